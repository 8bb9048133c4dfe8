"""Fuzzing the reader of program files: `python -m export.mutations SEED COUNT`, in `tests`.

A checksum stops plain damage, so these files are changed and then sealed again. Each has to raise
`FormatError`, or load and then run or raise one of Burnish's errors.
"""

import contextlib
import copy
import json
import random
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import burnish as bn
from burnish import _core, nn, optim
from export.files import pack, sealed, unpack

F = nn.functional
NUMBERS = [0, 1, 2, 3, 4, 5, 7, 8, 31, 32, 33, 64, -1, -2]
EXTREMES = [2**20, 2**20 + 1, 2**31, 2**32, 2**40, 2**57, 2**62, 2**63 - 1, -(2**63), 2**64 - 1]
ODDITIES = [None, True, "", "nan", 0.5, 1e308, [], {}, {"batch": []}, {"batch": [-3, 1]}]
DTYPES = [*bn.__array_namespace_info__().dtypes(), "float16", "bfloat16"]
# A valid program may compute for as long as it likes, so larger ones are only loaded.
MOST_ELEMENTS = 1 << 22


def _training(model):
    opt = optim.SGD(model, lr=0.1)
    return lambda x: opt.update(bn.grad(lambda m: m(x).var())(model))


def _attention(q):
    def attend(q):
        key, mask = q[:, :1], q[..., :3] > 0
        return F.scaled_dot_product_attention(q, key, key, mask, is_causal=True, enable_gqa=True)

    return attend(q), bn.grad(lambda q: attend(q).sum())(q)


def _indexing(x):
    order, y = bn.argsort(x, axis=1), x.copy()
    y[:, ::-2] = 1
    slope = bn.grad(lambda x: bn.take_along_axis(x, order, axis=1).prod())(x)
    return bn.concat([y, slope.cumsum(axis=1)]).T, bn.bitcast(x, bn.uint32) >> 3, order // 2 % 3


def _routines(x):
    rows = bn.scan(lambda c, row: (c * row, c), x[0], x)
    chosen = bn.cond(x[0, 0] > 0, lambda: x, lambda: bn.grad(bn.checkpoint(bn.max))(x))
    square = x.reshape(-1, 2, 2)
    return rows, chosen, bn.fft.fft(x), bn.linalg.svd(square), bn.linalg.solve(square, square)


def seeds(folder):
    """Small programs that between them hold every operation but `while`, which may never end."""
    bn.random.seed(0)
    pools = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1, groups=2), nn.MaxPool2d(2, 1), nn.AvgPool2d(2))
    blocks = bn.quantize(nn.Sequential(nn.Embedding(4, 32), nn.Linear(32, 3)), "q4_0")
    found = []
    for function, example in [
        (_training(pools), bn.ones((2, 2, 6, 5))),
        (
            _training(nn.Sequential(nn.ConvTranspose1d(2, 3, 3, 2), nn.Dropout())),
            bn.ones((2, 2, 4)),
        ),
        (
            nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU()).to(bn.float16),
            bn.ones((2, 3), bn.float16),
        ),
        (blocks, bn.zeros((2, 3), bn.int64)),
        (_attention, bn.ones((2, 2, 3, 4))),
        (_indexing, bn.ones((2, 4))),
        (_routines, bn.ones((2, 4))),
    ]:
        bn.export(function, example, folder / "seed.burnish")
        description, tensors = unpack((folder / "seed.burnish").read_bytes())
        found.append((description | {"single": "same"}, tensors))
    return found


def places(tree):
    """Yield each container in a JSON tree with each of its keys."""
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def _change_one_thing(rng, tree, words):
    holder, key = rng.choice(list(places(tree)))
    old, luck = holder[key], rng.random()
    if luck < 0.05:
        del holder[key]
    elif luck < 0.1:
        holder[key] = copy.deepcopy(rng.choice(ODDITIES))
    elif isinstance(old, bool):
        holder[key] = not old
    elif isinstance(old, int):
        holder[key] = rng.choice([old + 1, old - 1, rng.choice(NUMBERS), rng.choice(EXTREMES)])
    elif isinstance(old, str):
        holder[key] = rng.choice(words.get(key, [old + "\0"]))
    elif isinstance(old, list) and old:
        old.insert(rng.randint(0, len(old)), copy.deepcopy(rng.choice(old)))
        del old[: rng.randint(0, 1)]


def _isolated(rng, description):
    """One node, on inputs of its own, so that a change to it need not suit its neighbours."""
    nodes = description["graph"]["nodes"]
    chosen = rng.choice([node for node in nodes if node["inputs"] and node["op"] != "result"])
    types = [{key: nodes[at][key] for key in ("dtype", "shape")} for at in chosen["inputs"]]
    made = [each | {"op": "input", "index": at, "inputs": []} for at, each in enumerate(types)]
    made.append(chosen | {"inputs": list(range(len(types)))})
    for reader in nodes:
        if reader["op"] == "result" and nodes[reader["inputs"][0]] is chosen:
            made.append(reader | {"inputs": [len(types)]})

    def fix(tree):
        if isinstance(tree, dict) and "batch" in tree:
            return sum(c * 3**power for power, c in enumerate(tree["batch"]))
        if isinstance(tree, dict):
            return {key: fix(item) for key, item in tree.items()}
        return [fix(item) for item in tree] if isinstance(tree, list) else tree

    return fix(made), len(types)


def _replace_all(rng, tree):
    """Change a size or a dtype wherever it stands, which often gives another valid graph."""
    lists = [holder[key] for holder, key in places(tree) if key == "shape" and holder[key]]
    if rng.random() < 0.3 or not lists:
        typed = [holder for holder, key in places(tree) if key == "dtype"]
        old, new = rng.choice(typed)["dtype"], rng.choice(DTYPES)
        for holder in typed:
            holder["dtype"] = new if holder["dtype"] == old else holder["dtype"]
        return
    old, new = rng.choice(rng.choice(lists)), rng.choice(NUMBERS * 2 + EXTREMES)
    for shape in lists:
        shape[:] = [new if size == old else size for size in shape]


def mutant(rng, description, tensors, words):
    """Return the bytes of a changed file."""
    description, luck = json.loads(json.dumps(description)), rng.random()
    if luck < 0.1:
        body = bytearray(pack(description, tensors)[16:])
        for _ in range(rng.randint(1, 3)):
            near = rng.choice([rng.randrange(len(body)), rng.randrange(16), -rng.randrange(900)])
            body[near] = rng.choice([rng.randrange(256), *b'0123456789,:"[]{}'])
        return sealed(bytes(body[: rng.choice([len(body)] * 5 + [rng.randrange(len(body))])]))
    if luck < 0.4:
        if rng.random() < 0.3:
            _replace_all(rng, description)
        else:
            _change_one_thing(rng, description, words)
        return pack(description, tensors)

    nodes, count = _isolated(rng, description)
    for _ in range(rng.randint(0, 2)):
        _replace_all(rng, nodes)
    for _ in range(rng.randint(0, 2)):
        if target := rng.choice([nodes[count], rng.choice(nodes)]):
            _change_one_thing(rng, target, words)
    ports = [
        {"name": str(at), "dtype": n.get("dtype"), "shape": n.get("shape")}
        for at, n in enumerate(nodes)
    ]
    graph = {"nodes": nodes, "outputs": [len(nodes) - 1]}
    changes = {"inputs": ports[:count], "outputs": ports[-1:], "writes": [], "graph": graph}
    return pack(description | changes, {})


def _numbers(tree):
    return [holder[key] for holder, key in places(tree) if type(holder[key]) is int]


def _run(rng, program, description):
    """Call it on values that are seldom valid as indices or limits, but small as often."""
    batch = rng.choice([1, 2, 3])
    shapes = [holder[key] for holder, key in places(description) if key == "shape"]
    sizes = [np.prod([float(abs(n) + 1) for n in _numbers(shape)]) for shape in shapes]
    if (
        max(
            [*sizes, *(h[k] for h, k in places(description) if k == "length" and type(h[k]) is int)]
        )
        > MOST_ELEMENTS
    ):
        return "loaded"
    draws, inputs = np.random.default_rng(rng.getrandbits(32)), []
    for dtype, shape in program.inputs.values():
        values = draws.integers(
            *rng.choice([(0, 2), (-9, 10), (-(2**40), 2**40)]),
            [batch if n is None else n for n in shape],
        )
        inputs.append(bn.asarray(values, device="cpu").astype(dtype))
    try:
        for output in program._run(inputs):
            output.tobytes()
    except (bn.IndexOutOfRange, bn.ArgumentError, bn.ShapeError, bn.OutOfMemory):
        return "raised"
    return "ran"


def fuzz(seed, count, folder):
    """Return how many files had each outcome. The last one stays in `folder`."""
    rng, outcomes, originals = random.Random(seed), Counter(), seeds(folder)
    words = {"dtype": DTYPES}
    for holder, key in (place for description, _ in originals for place in places(description)):
        if isinstance(holder[key], str) and key != "dtype":
            words[key] = list(dict.fromkeys([*words.get(key, []), holder[key]]))
    path = folder / "mutant.burnish"
    for number in range(count):
        path.write_bytes(mutant(rng, *rng.choice(originals), words))
        outcome = "refused"
        with contextlib.suppress(bn.FormatError):
            program = bn.load_program(path)
            outcome = _run(rng, program, json.loads(program._core.description()))
        assert not _core.panic_count(), number
        outcomes[outcome] += 1
    return outcomes


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    place = Path(sys.argv[3] if sys.argv[3:] else tempfile.mkdtemp())
    print(f"the last file is in {place}", file=sys.stderr)
    print(json.dumps(fuzz(int(sys.argv[1]), int(sys.argv[2]), place)))
