"""Each parser, given damaged copies of what Burnish wrote. What it accepts is then used."""

import contextlib
import functools
import gzip
import json
import shutil
import signal
import struct
from pathlib import Path

import numpy as np
import tokenizers

import burnish as bn
from abuse.cage import IS_LONG, rng_for
from abuse.damage import PLAIN, WITH_TENSORS, byte_edits, edits
from burnish import _core, nn, optim
from burnish.models._gguf import reader, writer
from burnish.serve._bodies import _inflate
from burnish.serve._protocol import Protocol
from burnish.serve._refusal import Refusal

REFUSALS = (bn.BurnishError,)
QUICK = 120
COUNT = 3000 if IS_LONG else QUICK
_TEXT = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_TEXT |= {"num_attention_heads": 2, "max_position_embeddings": 16, "eos_token_id": 2}
_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ROPE |= {"original_max_position_embeddings": 8}
CONFIGS = {
    "GPT2": {"vocab_size": 8, "n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 16}
    | {
        "n_inner": 32,
        "layer_norm_epsilon": 1e-5,
        "attn_pdrop": 0.1,
        "activation_function": "gelu_new",
    },
    "Llama": _TEXT
    | {"rope_scaling": _ROPE, "rope_theta": 500.0, "rms_norm_eps": 1e-5, "head_dim": 16}
    | {"num_key_value_heads": 1, "auto_map": {}, "architectures": ["LlamaForCausalLM"]},
    "BERT": _TEXT
    | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "no", "1": "yes"}}
    | {"type_vocab_size": 2, "hidden_act": "gelu", "layer_norm_eps": 1e-9},
    "ResNet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "num_channels": 3}
    | {"num_labels": 2, "layer_type": "bottleneck"},
}


def with_header(header, data):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def header_of(file):
    end = 8 + int.from_bytes(file[:8], "little")
    return json.loads(file[8:end]), file[end:]


def saved_trees():
    tree = {"a": [bn.ones((2, 1)), (np.inf, None)], 3: {"b": bn.ones(2, bn.bool)}}
    bn.save("tree", tree)
    header, data = header_of(whole := Path("tree").read_bytes())
    metadata = header["__metadata__"]

    def load(file):
        Path("damaged").write_bytes(file)
        repr(bn.load("damaged"))

    def with_tree(text):
        load(with_header(header | {"__metadata__": metadata | {"burnish.tree": text}}, data))

    yield "bytes", load, byte_edits(whole, rng_for("tree"), COUNT)
    yield "header", lambda new: load(with_header(new, data)), edits(header)
    yield (
        "tree",
        lambda new: with_tree(json.dumps(new)),
        edits(json.loads(metadata["burnish.tree"])),
    )
    yield "nesting", with_tree, [(n, '{"list":[' * n + "]}" * n) for n in (100, 400, 10**5)]


def pickles():
    def rebuild(arguments):
        if isinstance(arguments, tuple):
            with contextlib.suppress(TypeError):
                repr(_core.unpickle(*arguments) + 1)

    values = [*PLAIN, b"", b"\xff" * 2, int, nn.Linear, "bool", "int8", (2**32, 2**32), (1,) * 40]
    for x in (bn.ones((2, 1)), nn.Parameter(bn.ones(0)), bn.ones(2, bn.bool)):
        yield x.dtype.name, rebuild, edits(x.__reduce__()[1], values)


def _training():
    bn.random.seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    return model, optim.Adam(model, lr=optim.cosine(0.1, steps=9, warmup_steps=2))


def _loader():
    return bn.data.Loader((np.ones((6, 2)), np.ones((6, 2))), 2, shuffle=True, seed=0)


def states():
    def step(model, opt):
        opt.update(bn.grad(lambda m: m(bn.ones((2, 2))).sum())(model))

    def into_optimizer(state):
        model, opt = _training()
        opt.load_state_dict(state)
        step(model, opt)

    def into_loader(state):
        (loader := _loader()).load_state_dict(state)
        list(loader), list(loader), loader.state_dict()

    def edits_within(state):
        return list(edits(state, WITH_TENSORS))[len(WITH_TENSORS) :]

    model, opt = _training()
    step(model, opt)
    next(iter(loader := _loader()))
    yield "optimizer", into_optimizer, edits_within(opt.state_dict())
    yield "loader", into_loader, edits_within(loader.state_dict())


def checkpoints():
    class Stop(bn.train.Callback):
        def on_step_end(self, run, loss):
            if run.step == 4:
                signal.raise_signal(signal.SIGINT)

    def fit(*more):
        model, opt = _training()
        callbacks = [bn.train.EarlyStopping(), bn.train.ReduceOnPlateau(), *more]
        options = {
            "loss": "mse",
            "metrics": ["mae"],
            "epochs": 3,
            "accumulate": 2,
            "verbose": False,
        }
        options |= {"validation": _loader(), "callbacks": callbacks, "checkpoint": "run"}
        repr(dict(bn.train.fit(model, _loader(), optimizer=opt, **options)))

    def resume(state):
        if isinstance(state, dict):
            bn.save("run/checkpoint.safetensors", state)
            fit()

    with contextlib.suppress(KeyboardInterrupt):
        fit(Stop())
    yield "state", resume, edits(bn.load("run/checkpoint.safetensors"), WITH_TENSORS)


def _model(name):
    model = getattr(bn.models, name)(CONFIGS[name])
    if name != "ResNet":
        words = {word: i for i, word in enumerate(["a", "b", "ab", "c", "d", "e", "f"])}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(words, [("a", "b")]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["</s>"])
        model.tokenizer = bn.models.Tokenizer(
            backend, chat_template="{{ messages[0].content }}", special_tokens={"eos_token": "</s>"}
        )
    return model


def _use(path):
    model = bn.models.load(path)
    model.config.labels  # noqa: B018
    model(bn.ones((1, 3, 8, 8)) if isinstance(model, bn.models.ResNet) else [[1, 2]])
    if tokenizer := getattr(model, "tokenizer", None):
        tokenizer.decode(tokenizer.encode("abc"))
        tokenizer.render_chat([{"role": "user", "content": "ab"}])
    if hasattr(model, "generate"):
        model.generate([1], max_new_tokens=2)


def folders():
    def load(folder, file, content):
        shutil.rmtree("copy", ignore_errors=True)
        shutil.copytree(folder, "copy")
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        Path("copy", file).write_bytes(data)
        _use("copy")

    for name in CONFIGS:
        bn.models.save(name, _model(name))
    shutil.copytree("GPT2", "shards")
    shard = Path("shards/model.safetensors").rename("shards/1.safetensors")
    index = {"weight_map": {"a": shard.name, "b": shard.name}}
    Path("shards/model.safetensors.index.json").write_text(json.dumps(index))
    Path("GPT2/generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    files = [f"{name}/config.json" for name in CONFIGS] + ["shards/model.safetensors.index.json"]
    bn.models.save("adapted", nn.add_lora(_model("BERT"), 2, targets="query"))
    Path("BERT/modules.json").write_text('[{"path": "1_Pooling", "type": "Pooling"}]')
    files += ["adapted/adapter_config.json", "BERT/modules.json"]
    for file in map(Path, [*files, "GPT2/generation_config.json", "GPT2/tokenizer_config.json"]):
        yield file, functools.partial(load, *file.parts), edits(json.loads(file.read_text()))
    header, data = header_of(whole := Path("GPT2/model.safetensors").read_bytes())
    weights = functools.partial(load, "GPT2", "model.safetensors")
    few = dict(list(header.items())[:3])
    changed = ((how, header | new) for how, new in edits(few) if isinstance(new, dict))
    yield "header", lambda new: weights(with_header(new, data)), changed
    yield (
        "bytes",
        weights,
        byte_edits(whole, rng_for("weights"), COUNT // 4, len(whole) - len(data)),
    )


def gguf_files():
    def load(data):
        Path("damaged.gguf").unlink(missing_ok=True)
        Path("damaged.gguf").write_bytes(data)
        _use("damaged.gguf")

    def with_metadata(file, metadata):
        def stored(kind, shape, offset):
            size = reader.layout.byte_count(kind, shape)
            data = bn.frombuffer(file._map[file._start + offset :][:size], bn.uint8)
            return writer.Stored(kind, shape, lambda: data)

        tensors = {name: stored(*entry) for name, entry in file.entries.items()}
        try:
            writer.write("damaged.gguf", metadata, tensors)
        except (AttributeError, KeyError, OverflowError, TypeError, struct.error):
            return  # The format cannot hold this value.
        _use("damaged.gguf")

    values = [True, 0, 1, 3, 2**31 - 1, 2**32 - 1, -1.0, 1e-45, 3e38, np.nan, "", "junk", "llama"]
    values += ["a b c", [], ["junk"], ["a"] * 8]
    for name in ("GPT2", "Llama"):
        bn.models.save(path := f"{name}.gguf", bn.quantize(_model(name), "q8_0"))
        file = reader.File(path)
        arrays = [np.full(8, value) for value in (np.nan, -1, 2, 3, 6)]
        changed = [*edits(file.metadata, values)]
        changed += [(f"{k}={a}", file.metadata | {k: a}) for k in file.metadata for a in arrays]
        yield f"{name} metadata", functools.partial(with_metadata, file), changed
        yield name, load, byte_edits(Path(path).read_bytes(), rng_for(name), COUNT, file._start)


def _texts(name, pieces, longest):
    rng = rng_for(name)
    texts = ("".join(rng.choices(pieces, k=rng.randrange(longest))) for _ in range(10 * COUNT))
    return [(ascii(text), text) for text in dict.fromkeys(texts)]


def names():
    def einsum(text):
        terms = text.partition("->")[0].split(",")
        ranks = [sum(map(str.isalpha, term)) + term.count("...") for term in terms]
        arrays = [np.arange(2.0**rank).reshape((2,) * rank) for rank in ranks]
        got = bn.einsum(text, *arrays)
        assert np.array_equal(got, np.einsum(text.replace(" ", ""), *arrays))

    pieces = [*"iijjkkA,,", "...", "...", "->", "->", *" .->1\0é\ud800"]
    yield "einsum", einsum, _texts("einsum", pieces, 9)
    pieces = ["cpu", "cuda", "metal", *"::01-+ \0٣", "9" * 30]
    yield "device", lambda text: bn.ones(1, device=text), _texts("device", pieces, 5)
    pieces = ["float", "int", "u", "b", "bool", "complex", "32", "64", *"8f<,( \0\ud800", "9" * 30]
    yield "dtype", lambda text: bn.ones(1, text), _texts("dtype", pieces, 4)


def requests():
    examples = bn.ones((2, 2)), bn.ones(2, bn.uint8), bn.ones(2, bn.bool)
    bn.export(
        lambda x, n, on: x * (n * on)[:, None],
        examples,
        "served.burnish",
        input_names=[*"xnb"],
        output_names=["y"],
    )
    protocol = Protocol("model", bn.load_program("served.burnish"), 8)
    inputs = [
        {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [[1.5, "NaN"]]},
        {"name": "n", "datatype": "UINT8", "shape": [1], "data": [3]},
        {"name": "b", "datatype": "BOOL", "shape": [1], "parameters": {"binary_data_size": 1}},
    ]
    outputs = [{"name": "y", "parameters": {"binary_data": False}}]
    message = {"id": "7", "inputs": inputs, "outputs": outputs, "parameters": {}}
    body = json.dumps(message).encode()
    protocol.decode(body + b"\1", str(len(body)))

    def answer(text):
        with contextlib.suppress(Refusal):
            request = protocol.decode(text + b"\1", str(len(text)))
            protocol.encode(request, request.inputs[:1])

    def inflate(data):
        with contextlib.suppress(Refusal):
            answer(_inflate(bytearray(data), "gzip", 1000))

    yield "json", lambda new: answer(json.dumps(new).encode()), edits(message)
    yield "bytes", answer, byte_edits(body, rng_for("body"), COUNT)
    yield "gzip", inflate, byte_edits(gzip.compress(body, mtime=0), rng_for("gzip"), COUNT)


def cases():
    for kind in (saved_trees, pickles, states, checkpoints, folders, gguf_files, names, requests):
        for part, parse, inputs in kind():
            inputs = list(inputs)
            if not IS_LONG and kind in (checkpoints, folders, gguf_files):
                inputs = rng_for(str(part)).sample(inputs, min(len(inputs), QUICK // 3))
            for how, damaged in inputs:
                yield f"{kind.__name__} {part}: {how!a}", functools.partial(parse, damaged)
