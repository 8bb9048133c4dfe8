"""What every family does, checked against `transformers` for each row of the table."""

import pickle

import numpy as np
import peft
import pytest
import torch

import burnish as bn
from burnish import nn, optim
from burnish.models._family import registered
from burnish.nn._quantized import Quantized

from ..pretrained.tiny import assert_close
from .rows import all_rows

ROWS = all_rows()
every_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
main_rows = pytest.mark.parametrize(
    "row", [row for row in ROWS if not row.is_variant], ids=lambda row: row.name
)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def theirs(row, source):
    return row.write(source)


@pytest.fixture
def ours(theirs, source):
    return bn.models.load(source)


def test_each_model_type_has_a_row():
    assert {kind for kind, _ in registered()} <= {row.model_type for row in ROWS}


@every_row
def test_outputs_match_and_transformers_reads_what_is_saved(row, theirs, ours, tmp_path):
    inputs, expected = row.inputs.values(), row.expected(theirs)
    assert not any(module.training for module in ours.modules())
    assert_close(ours(*inputs), expected)

    bn.models.save(tmp_path / "saved", ours)
    assert_close(bn.models.load(tmp_path / "saved")(*inputs), expected)
    assert_close(row.expected(row.read(tmp_path / "saved")), expected)


@main_rows
def test_it_compiles_on_each_device_and_pickles(row, theirs, source, device):
    inputs, expected = row.inputs.values(), row.expected(theirs)
    with bn.use_device("cpu"):
        model = bn.models.load(source, device=device)
    assert {str(x.device) for x in model.state_dict().values()} == {str(device)}
    assert_close(bn.jit(model)(*inputs), expected)
    assert_close(bn.jit(pickle.loads(pickle.dumps(model.clone())))(*inputs), expected)


@main_rows
def test_it_trains_through_fit_as_in_pytorch(row, theirs, ours):
    before = row.expected(theirs)
    targets = np.random.default_rng(0).normal(size=before.shape).astype(np.float32)
    optimizer, losses = torch.optim.SGD(theirs.train().parameters(), lr=0.01), []
    for _ in range(2):
        loss = torch.nn.functional.mse_loss(row.call(theirs, row.inputs), torch.tensor(targets))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    # CLIP scores each image against each text, so its targets depend on the rows' order.
    options = {"epochs": 2, "shuffle": False, "verbose": False}
    data = tuple(row.inputs.values()), targets
    history = bn.train.fit(ours, data, loss="mse", optimizer=optim.SGD(ours, lr=0.01), **options)
    assert_close(np.array(history["loss"]), losses)
    assert_close(ours.eval()(*row.inputs.values()), row.expected(theirs.eval()))


@main_rows
def test_it_takes_lora_that_peft_reads(row, theirs, ours, source, tmp_path):
    inputs, before = row.inputs.values(), row.expected(theirs)
    nn.add_lora(ours, rank=2, targets=row.lora_targets)
    for name, x in ours.parameters().items():
        if name.endswith("lora_b"):
            x.assign(np.random.default_rng(0).normal(0, 0.2, x.shape).astype(np.float32))
    bn.models.save_adapter(adapter := tmp_path / "adapter", ours)
    expected = row.expected(peft.PeftModel.from_pretrained(theirs, adapter))
    assert not np.allclose(expected, before, atol=1e-3)
    assert_close(ours(*inputs), expected)
    assert_close(bn.models.load(adapter)(*inputs), expected)
    assert_close(nn.merge_lora(ours)(*inputs), expected)


@main_rows
@pytest.mark.usefixtures("unrounded")
def test_it_quantizes_and_is_saved_so(row, theirs, ours, tmp_path):
    inputs, small = row.inputs.values(), bn.quantize(ours, "q8_0")
    assert any(name.endswith("_q8_0") for name in small.state_dict())
    # A sharp softmax or a router can magnify rounding at will. So the weights are bounded, and
    # the outputs are those that the oracle computes from the rounded weights.
    for name, weight in ours.parameters().items():
        layer, _, key = name.rpartition(".")
        rounded = getattr(dict(small.named_modules()).get(layer), key, weight)
        # Half a step of 127, and the rounding of the step to float16.
        assert abs(rounded - weight).max() <= (1 / 254 + 2**-11) * abs(weight).max()
        weight.assign(rounded)
    bn.models.save(tmp_path / "rounded", ours)
    assert_close(got := small(*inputs), row.expected(row.read(tmp_path / "rounded")))
    bn.models.save(tmp_path / "small", small)
    assert_close(bn.models.load(tmp_path / "small")(*inputs), got)


@main_rows
@pytest.mark.usefixtures("unrounded")
def test_int8_is_saved_and_never_unpacked(row, ours, tmp_path, monkeypatch):
    inputs = tuple(row.inputs.values())
    small = bn.quantize(ours, "int8", calibration=[inputs])
    assert any(name.endswith("_input_scales") for name in small.state_dict())
    bn.models.save(tmp_path / "small", small)
    again, unpack = bn.models.load(tmp_path / "small"), Quantized._unpacked
    layers = dict(small.named_modules())
    for name, weight in ours.parameters().items():
        layer, _, key = name.rpartition(".")
        rounded = getattr(layers.get(layer), key, weight)
        # Smoothing moves a feature's step by a small factor.
        assert abs(rounded - weight).max() <= abs(weight).max() / 32
        weight.assign(rounded)

    def only_lookups(layer, key, *rows):
        assert isinstance(layer, nn.Embedding) and rows
        return unpack(layer, key, *rows)

    monkeypatch.setattr(Quantized, "_unpacked", only_lookups)
    assert_close(again(*inputs), ours(*inputs))


@main_rows
def test_it_exports_with_a_free_batch_and_free_lengths(row, theirs, ours, tmp_path):
    path, free = tmp_path / "model.burnish", {name: [axis] for name, axis in row.lengths.items()}
    bn.export(ours, tuple(row.inputs.values()), path, input_names=[*row.inputs], dynamic_axes=free)
    smaller = {name: x[:2] for name, x in row.inputs.items()}
    for name, axis in row.lengths.items():
        smaller[name] = smaller[name].take(range(smaller[name].shape[axis] * 2 // 3), axis)
    program = bn.load_program(path)
    for inputs in (row.inputs, smaller):
        assert_close(program(*inputs.values()), row.expected(theirs, inputs))
