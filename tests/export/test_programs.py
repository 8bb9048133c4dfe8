"""What `export` makes of models and functions, and how a loaded program behaves."""

import dataclasses
import os
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import torch

import burnish as bn
from burnish import _core, nn, optim
from export.values import BATCHES, RNG, close, floats
from ops.compare import raises


def small_cnn(layers):
    return layers.Sequential(
        *(layers.Conv2d(1, 4, 3, padding=1), layers.BatchNorm2d(4), layers.ReLU()),
        *(layers.MaxPool2d(2), layers.Flatten(), layers.Linear(36, 5)),
    )


def twins():
    """The same model in Burnish and in PyTorch."""
    torch.manual_seed(0)
    model, peer = small_cnn(nn), small_cnn(torch.nn)
    peer(torch.randn(8, 1, 6, 6))
    model.load_state_dict({name: x.numpy() for name, x in peer.state_dict().items()})
    return model, peer


def stepper(model, opt):
    def step(x, y):
        loss, grads = bn.value_and_grad(lambda m: nn.functional.cross_entropy(m(x), y))(model)
        opt.update(grads)
        return loss

    return step


def test_a_module_is_exported_in_evaluation_mode_and_keeps_its_own(exported, device):
    model, peer = twins()
    model[2].eval()
    program = exported(model, floats(4, 1, 6, 6))
    assert [layer.training for layer in model] == [True, True, False, True, True, True]
    assert program.writes == () and program.device == device
    for batch in BATCHES:
        x = floats(batch, 1, 6, 6)
        close(program(x), peer.eval()(torch.from_numpy(x)).detach())


def test_a_training_step_follows_pytorch_and_resumes(exported, tmp_path, device):
    model, peer = twins()
    before = model.state_dict()
    step = stepper(model, optim.SGD(model, lr=0.05, momentum=0.9))
    program = exported(step, (floats(4, 1, 6, 6), np.zeros(4, np.int64)))
    assert all(bn.array_equal(x, before[name]) for name, x in model.state_dict().items())

    opt = torch.optim.SGD(peer.parameters(), lr=0.05, momentum=0.9)
    for batch in (6, 1, 9, 6):
        x, y = floats(batch, 1, 6, 6), RNG.integers(5, size=batch)
        loss = torch.nn.functional.cross_entropy(peer(torch.from_numpy(x)), torch.from_numpy(y))
        opt.zero_grad()
        loss.backward()
        opt.step()
        close(program(x, y), loss.detach())
        program.save(tmp_path / "again.burnish")
        program = bn.load_program(tmp_path / "again.burnish")
    assert not model.load_state_dict(program.state_dict(), strict=False).missing_keys
    for name, x in peer.state_dict().items():
        close(model.state_dict()[name], x)


def test_random_numbers_and_schedules_go_on_as_in_the_function(exported):
    model = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.5), nn.Linear(16, 2))
    step = stepper(model, optim.AdamW(model, lr=optim.cosine(0.1, steps=5)))
    program = exported(step, (floats(4, 3), np.zeros(4, np.int64)))
    for batch in (5, 5, 1, 8):
        x, y = floats(batch, 3), RNG.integers(2, size=batch)
        close(program(x, y), step(x, y))


def test_an_error_leaves_the_state_as_it_was(exported):
    model = nn.Linear(3, 2)
    program = exported(stepper(model, optim.Adam(model)), (floats(4, 3), np.zeros(4, np.int64)))
    before = program.state_dict()
    with raises(bn.IndexOutOfRange, "cross_entropy", ["7"]):
        program(floats(2, 3), np.array([0, 7]))
    assert all(bn.array_equal(x, before[name]) for name, x in program.state_dict().items())


def test_loops_and_branches(exported, device):
    def function(x):
        total, sums = bn.scan(lambda c, row: (c + row, c), bn.zeros(3), x, reverse=True)
        power = bn.while_loop(lambda p: p < len(x), lambda p: p * 2, bn.asarray(1))
        signed = bn.cond(x[0, 0] > 0, lambda: x, lambda: -x)
        slope = bn.grad(lambda x: bn.checkpoint(bn.sin)(x).sum())(x)
        return total, sums, power, signed, slope

    program = exported(function, floats(4, 3))
    for batch in BATCHES:
        x = floats(batch, 3)
        sums, power = np.cumsum(x[::-1], axis=0)[::-1] - x, 1 << (batch - 1).bit_length()
        expected = x.sum(axis=0), sums, power, x * np.sign(x[0, 0]), np.cos(x)
        for pair in zip(program(x), expected, strict=True):
            close(*pair)


def test_attention(exported, device):
    def function(q, k, lengths):
        return nn.functional.scaled_dot_product_attention(q, k, k, kv_lengths=lengths)

    program = exported(function, (floats(2, 2, 3, 4), floats(2, 2, 5, 4), np.array([5, 2])))
    q, k, lengths = floats(3, 2, 3, 4), floats(3, 2, 5, 4), np.array([1, 5, 3])
    scores = np.where(np.arange(5) < lengths[:, None, None, None], q @ k.mT / 2, -np.inf)
    close(program(q, k, lengths), scipy.special.softmax(scores, axis=-1) @ k)


@pytest.mark.parametrize("scheme", ["q8_0", "q4_0", "q4_k", "float16"])
def test_quantized_weights_stay_quantized(exported, tmp_path, scheme):
    model = bn.quantize(nn.Sequential(nn.Embedding(64, 256), nn.Linear(256, 512)), scheme)
    program, tokens = exported(model, np.zeros((2, 3), np.int64)), RNG.integers(64, size=(5, 3))
    close(program(tokens), model(tokens))
    assert (tmp_path / "0.burnish").stat().st_size < 0.52 * 4 * (64 + 512) * 256


def test_a_file_is_the_same_from_any_device(tmp_path, gpu):
    model, peer = twins()
    x, y = floats(3, 1, 6, 6), np.array([0, 4, 1])
    bn.export(stepper(model, optim.Adam(model)), (x, y), tmp_path / "step.burnish")
    program = bn.load_program(tmp_path / "step.burnish", device="cpu")
    loss = program(bn.asarray(x), y)
    assert str(loss.device) == "cpu"
    scores = peer(torch.from_numpy(x))
    close(loss, torch.nn.functional.cross_entropy(scores, torch.from_numpy(y)).detach())


@pytest.mark.vulkan
def test_a_dtype_that_the_device_lacks_stays_on_the_cpu(tmp_path):
    model = nn.Linear(3, 2)
    step, x, y = stepper(model, optim.Adam(model, lr=0.1)), floats(4, 3), np.array([0, 1, 1, 0])
    bn.export(step, (x, y), tmp_path / "step.burnish")
    script = (
        "import burnish as bn; p = bn.load_program('step.burnish', device='vulkan:0');"
        f"print(*(p({x.tolist()}, {y.tolist()}).item() for _ in range(3)),"
        "*(p.state_dict()[name].device for name in ('weight', 'optimizer.rate')))"
    )
    variables = os.environ | {"BURNISH_GPU_LIMITS": "no-float64"}
    command = [sys.executable, "-c", script]
    words = subprocess.check_output(command, cwd=tmp_path, env=variables, timeout=120).split()
    assert words[3:] == [b"vulkan:0", b"cpu"]
    np.testing.assert_allclose(list(map(float, words[:3])), [step(x, y) for _ in "123"], 1e-5)


@dataclasses.dataclass
class Result:
    low: bn.Tensor
    rest: list


Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    ("wrap", "kind", "names"),
    [
        (lambda a, b: [a, None, (b,)], tuple, ["output_0", "output_1"]),
        (lambda a, b: {"a": a, "more": {"b": b}}, dict, ["a", "more.b"]),
        (lambda a, b: Result(a, [b]), dict, ["low", "rest.0"]),
        (Pair, tuple, ["left", "right"]),
    ],
)
def test_outputs_are_named_after_the_result(exported, wrap, kind, names):
    program, x = exported(lambda x: wrap(x - 1, x + 1), floats(2)), floats(3)
    result = program(x)
    assert (type(result), list(program.outputs)) == (kind, names)
    close(bn.stack(bn.tree.leaves(result)), [x - 1, x + 1])


def test_inputs_are_named_and_can_be_passed_by_name(exported):
    def function(batch, power, *rest):
        return (batch["a"] - batch["b"]) ** power + rest[0]

    examples = ({"a": floats(2), "b": floats(2)}, 2, floats(2))
    assert list(exported(function, examples).inputs) == ["batch.a", "batch.b", "input_2"]
    program = exported(function, examples, input_names=["größe", "b", "c"], output_names=["y"])
    assert program.outputs == {"y": (bn.float32, (None,))}
    assert program([5], c=[1], b=[2]).tolist() == [10.0]
    with raises(bn.ArgumentError, "program", ["'b'", "'d'"]):
        program([5], c=[1], d=[2])


def test_bad_calls_name_the_input(exported):
    program = exported(lambda x, y: x.sum(axis=1) + y, (floats(2, 3), np.zeros(2, np.int32)))
    y = np.zeros(4, np.int32)
    for args, error, mentions in [
        ((floats(4, 3),), bn.ArgumentError, ['"x", "y"', "1"]),
        ((floats(4, 2), y), bn.ShapeError, ['"x"', "(batch, 3)", "(4, 2)"]),
        ((floats(3), y), bn.ShapeError, ['"x"', "(3,)"]),
        ((floats(5, 3), y), bn.ShapeError, ['"x"', "5", '"y"', "4"]),
        ((floats(0, 3), y[:0]), bn.ShapeError, ["at least 1"]),
        ((np.zeros((4, 3)), y), bn.DTypeError, ['"x"', "float32", "float64"]),
        ((floats(1, 3), [0.5]), bn.DTypeError, ['"y"', "int32"]),
    ]:
        with raises(error, "program", mentions):
            program(*args)


def test_bad_exports_say_why_and_keep_the_old_file(tmp_path):
    path, x, layer = tmp_path / "kept.burnish", bn.ones((2, 3)), nn.Identity()
    path.write_text("old")

    def call_back(x):
        return _core.host_call("all_reduce", list, [x], [x])

    for function, options, error, mentions in [
        (lambda x: x[x > 0], {}, bn.TraceError, "values"),
        (lambda x: x.assign(x + 1), {}, bn.TraceError, "assigns to its tensor argument 0"),
        (lambda x: (x, 3), {}, bn.TraceError, "output_1 is 3"),
        (lambda x: setattr(layer, "seen", x + 1), {}, bn.TraceError, "Identity.seen"),
        (call_back, {}, bn.TraceError, "all_reduce runs Python"),
        (bn.exp, {"input_names": ["a", "b"]}, bn.ArgumentError, "input_names"),
        (lambda x: (x, x), {"output_names": ["a", "a"]}, bn.ArgumentError, "distinct"),
        (bn.exp, {"output_names": ["a\n"]}, bn.ArgumentError, "printable"),
        (bn.exp, {"dynamic_batch": ["nobody"]}, bn.ArgumentError, "nobody"),
    ]:
        with raises(error, mentions=[mentions]):
            bn.export(function, x, path, **options)
    with raises(bn.ArgumentError, "export", [".burnish or .onnx"]):
        bn.export(bn.exp, x, tmp_path / "model.pt")
    with raises(bn.FileError, "export", ["nowhere"]):
        bn.export(bn.exp, x, tmp_path / "nowhere" / "model.burnish")
    with raises(bn.TraceError, "export", ["outside jit"]):
        bn.jit(lambda x: bn.export(bn.exp, x, path))(x)
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", [path.name])


def test_saving_goes_through_a_link_and_keeps_the_mode(exported, tmp_path):
    target, link = tmp_path / "target", tmp_path / "link.burnish"
    target.touch(0o640)
    link.symlink_to(target)
    exported(bn.negative, floats(2)).save(link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert bn.load_program(target)([1.0]).tolist() == [-1.0]


def test_weights_can_be_replaced_after_compiling(exported):
    program, x = exported(nn.Linear(3, 2), floats(1, 3)), floats(4, 3)
    program(x)
    weight, bias = floats(2, 3), floats(2)
    program.load_state_dict({"weight": weight, "bias": bias})
    close(program(x), x @ weight.T + bias)


def test_filters_are_rearranged_once_and_keep_their_values(exported, tmp_path):
    program, x = exported(nn.Conv2d(3, 4, 2, bias=False), floats(1, 3, 2, 2)), floats(5, 3, 2, 2)
    for _ in range(2):
        weight = floats(4, 3, 2, 2)
        program.load_state_dict({"weight": weight})
        close(program(x)[..., 0, 0], np.einsum("nchw,ochw->no", x, weight))
        with bn.profile() as report:
            program(x)
        [reader] = [kernel for kernel in report.kernels if "(4, 3, 2, 2)" in kernel.operands]
        assert reader.name == "conv" and "(4, 3, 2, 2) channels-last" in reader.operands
        program.save(tmp_path / "again.burnish")
        close(bn.load_program(tmp_path / "again.burnish").state_dict()["weight"], weight, 0)


def test_results_outlive_later_calls_and_inputs_are_left_alone(exported):
    total = bn.zeros(3)

    def add(x):
        total.assign(total + x.sum(axis=0))
        return total, x

    program, given = exported(add, floats(2, 3)), np.ones((1, 3), np.float32)
    results = [program(bn.asarray(given, copy=False)) for _ in range(3)]
    given[:] = 9
    assert [(a[0].item(), b[0, 0].item()) for a, b in results] == [(1, 1), (2, 1), (3, 1)]
    assert total.tolist() == [0, 0, 0]


def test_under_transforms(exported):
    program, x = exported(lambda x: bn.stop_gradient(x) * x, floats(2, 3)), floats(4, 5, 3)
    close(bn.jit(lambda x: program(x) + 1)(x[0]), x[0] ** 2 + 1)
    close(bn.vmap(program)(x), x**2)
    close(exported(program, x[0])(x[0, :2]), x[0, :2] ** 2)
    with bn.autocast(bn.bfloat16):
        close(program(x[0]), x[0] ** 2)
    for transformed in (bn.grad(lambda x: program(x).sum()), bn.checkpoint(program)):
        with raises(bn.TraceError, "program", ["differentiated"]):
            transformed(bn.asarray(x[0]))


def test_threads_take_turns_with_state_and_any_number_of_batch_sizes(exported):
    count = bn.zeros((), bn.int64)

    def add(x):
        count.assign(count + x.sum())
        return count

    program, sizes = exported(add, np.ones(2, np.int64)), [*range(1, 100)] * 3
    with ThreadPoolExecutor(6) as pool:
        seen = list(pool.map(lambda n: program(np.ones(n, np.int64)).item(), sizes))
    assert max(seen) == sum(sizes) and len(set(seen)) == len(sizes)


def test_inspect(tmp_path):
    model = bn.quantize(nn.Linear(32, 2), "q8_0")
    bn.export(model, floats(1, 32), tmp_path / "m.burnish", input_names=["pixels"])
    command = [Path(sys.executable).with_name("burnish"), "inspect", "--tensors"]
    text = subprocess.check_output([*command, tmp_path / "m.burnish"], text=True, timeout=60)
    for part in ("'pixels': float32(batch, 32)", "(batch, 2)", "quantized_linear[q8_0]", "(2, 34)"):
        assert part in text
    bad = subprocess.run([*command, __file__], capture_output=True, text=True, timeout=60)
    assert bad.returncode == 1 and "no Burnish program" in bad.stderr
    assert "Traceback" not in bad.stderr
