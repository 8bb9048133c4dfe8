"""Fuzzing the reader of program files: `python -m export.mutations SEED COUNT`, in `tests`.

A checksum stops plain damage, so these files are changed and then sealed again. Each has to raise
`FormatError`, or load and then run or raise one of Burnish's errors. Those of version 1 start
from stored files, and so try the migration.
"""

import contextlib
import copy
import json
import math
import random
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import burnish as bn
from burnish import _core, nn, optim
from burnish._export.inspection import describe
from export.files import FUNCTIONS, RELATIONS, node, of_nodes, pack, sealed, unpack, with_sizes

F = nn.functional
NUMBERS = [0, 1, 2, 3, 4, 5, 7, 8, 31, 32, 33, 64, -1, -2]
EXTREMES = [2**20, 2**20 + 1, 2**31, 2**32, 2**40, 2**57, 2**62, 2**63 - 1, -(2**63), 2**64 - 1]
ODDITIES = [None, True, "", "nan", 0.5, 1e308, [], {}, {"batch": []}, {"batch": [-3, 1]}]
ODDITIES += [{"size": at} for at in (0, 1, 2, 99, -1)]
STORED = Path(__file__).parents[1] / "formats"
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


def _formulas(x):
    n, m = x.shape
    assert m < 50
    scale = math.sqrt(n) / m**0.5 + math.floor(n / 2) + n % 3
    joined = bn.concat([x[::2, -2:], x[1:, -2:]]) * scale
    return joined.reshape(-1), (x @ x.T).mean() if n > 1 else x.sum(), bn.eye(m)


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
        (_formulas, bn.ones((3, 4))),
    ]:
        axes = {"x": [1]} if function is _formulas else None
        bn.export(function, example, folder / "seed.burnish", dynamic_axes=axes)
        found.append(unpack((folder / "seed.burnish").read_bytes()))
    return found


def places(tree):
    """Yield each container in a JSON tree with each of its keys."""
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def graphs(tree):
    """Return each graph in a JSON tree, with the bodies."""
    return [holder for holder, key in places(tree) if key == "nodes"]


def _change_one_thing(rng, tree, words):
    holder, key = rng.choice(list(places(tree)))
    old, luck = holder[key], rng.random()
    if luck < 0.05:
        del holder[key]
    elif luck < 0.1:
        holder[key] = copy.deepcopy(rng.choice(ODDITIES))
    elif key == "op" and luck < 0.6:
        holder[key] = copy.deepcopy(rng.choice(words["op"]))
    elif isinstance(old, bool):
        holder[key] = not old
    elif isinstance(old, int):
        holder[key] = rng.choice([old + 1, old - 1, rng.choice(NUMBERS), rng.choice(EXTREMES)])
    elif isinstance(old, str):
        holder[key] = rng.choice(words.get(key, [old + "\0"]))
    elif isinstance(old, list) and old:
        old.insert(rng.randint(0, len(old)), copy.deepcopy(rng.choice(old)))
        del old[: rng.randint(0, 1)]


def _change_sizes(rng, description):
    """Add a step and use it, add a condition, or change what a case says of its sizes."""
    case, luck = rng.choice(description["cases"]), rng.random()
    sizes = case["sizes"]

    def formula():
        named = {"size": rng.randint(0, len(sizes["symbols"]) + len(sizes["steps"]))}
        return rng.choice([named] * 4 + [rng.choice(NUMBERS), rng.choice([*EXTREMES, 0.5, 1e308])])

    if luck < 0.5:
        holder, key = rng.choice([(h, k) for h, k in places(case) if k == "size"] or [({}, "size")])
        old = holder.get(key)
        sizes["steps"].append([rng.choice([*FUNCTIONS]), {"size": old}, formula()])
        new = len(sizes["symbols"]) + len(sizes["steps"]) - 1
        everywhere = [h for h, k in places(case["graph"]) if k == "size" and h[k] == old]
        for each in rng.choice([[holder], everywhere]):
            each["size"] = new
    elif luck < 0.65:
        sizes["conditions"].append([formula(), rng.choice(RELATIONS), formula()])
    elif luck < 0.8:
        sizes["conditions"].clear()
        rng.shuffle(description["cases"])
    else:
        _change_one_thing(rng, [sizes, case["example"]], {0: [*FUNCTIONS], 1: RELATIONS})


def _isolated(rng, description, words):
    """One changed node, on inputs of its own, so that the change need not suit its neighbours."""
    case = description["cases"][0]
    nodes, chosen = rng.choice(
        [
            (graph["nodes"], each)
            for graph in graphs(case)
            for each in graph["nodes"]
            if each["inputs"] and "result" not in each["op"]
        ]
    )
    count = len(chosen["inputs"])
    made = [nodes[at] | {"op": {"input": i}, "inputs": []} for i, at in enumerate(chosen["inputs"])]
    made.append(chosen | {"inputs": list(range(count))})
    for reader in nodes:
        if "result" in reader["op"] and nodes[reader["inputs"][0]] is chosen:
            made.append(reader | {"inputs": [count]})
    made = with_sizes(made, case["sizes"]["steps"], [3] * len(case["example"]))

    for _ in range(rng.randint(0, 2)):
        _replace_all(rng, made)
    for _ in range(rng.randint(0, 2)):
        if target := rng.choice([made[count], rng.choice(made)]):
            _change_one_thing(rng, target, words)
    ports = [
        {"name": str(at), "dtype": each.get("dtype"), "shape": each.get("shape")}
        for at, each in enumerate(made)
    ]
    alone = of_nodes([], node("iota", [], "int64", [1]))
    alone["cases"][0]["graph"] = {"nodes": made, "outputs": [len(made) - 1]}
    text = json.dumps(alone | {"inputs": ports[:count], "outputs": ports[-1:]})
    return _with_one_size_free(rng, json.loads(text)) if rng.random() < 0.3 else json.loads(text)


def _with_one_size_free(rng, description):
    """Claim that a size may be anything, which is true of few nodes at other sizes."""
    shapes = [h[k] for h, k in places(description["inputs"]) if k == "shape" and type(h[k]) is list]
    sizes = [size for shape in shapes for size in shape if type(size) is int]
    if sizes:
        (case,), old = description["cases"], rng.choice(sizes)
        case["sizes"]["symbols"], case["example"] = ["n"], [old]
        for holder, key in list(places(description)):
            if key == "shape" and type(holder[key]) is list:
                new = "n" if "name" in holder else {"size": 0}
                holder[key] = [new if size == old else size for size in holder[key]]
    return description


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
    version = 2 if "cases" in description else 1
    if luck < 0.1:
        body = bytearray(pack(description, tensors)[16:])
        for _ in range(rng.randint(1, 3)):
            near = rng.choice([rng.randrange(len(body)), rng.randrange(16), -rng.randrange(900)])
            body[near] = rng.choice([rng.randrange(256), *b'0123456789,:"[]{}'])
        length = rng.choice([len(body)] * 5 + [rng.randrange(len(body))])
        return sealed(bytes(body[:length]), version)
    if luck < 0.17:
        _replace_all(rng, description)
    elif luck < 0.35 or version == 1:
        _change_one_thing(rng, description, words)
    elif luck < 0.5:
        _change_sizes(rng, description)
    else:
        return pack(_isolated(rng, description, words), {})
    return pack(description, tensors, version)


def _largest(description, symbols):
    """Return the most elements of a tensor, or turns of a loop, in any case."""
    counts = [0]
    for case in description["cases"]:
        graph = with_sizes(case["graph"], case["sizes"]["steps"], symbols)
        for holder, key in places(graph):
            if key in ("shape", "length"):
                sizes = holder[key] if isinstance(holder[key], list) else [holder[key]]
                counts.append(math.prod(abs(n) + 1.0 for n in sizes if type(n) is int))
    return max(counts)


def _run(rng, program):
    """Call it on values that are seldom valid as indices or limits, but small as often."""
    description = json.loads(program._core.description())
    names = description["cases"][0]["sizes"]["symbols"]
    symbols = {name: rng.choice([1, 2, 3, 5]) for name in names}
    shapes = [[symbols.get(n, n) for n in port["shape"]] for port in description["inputs"]]
    sizes = [math.prod(n + 1.0 for n in shape) for shape in shapes]
    if max([*sizes, _largest(description, symbols.values())]) > MOST_ELEMENTS:
        return "loaded"
    draws, inputs = np.random.default_rng(rng.getrandbits(32)), []
    for (dtype, _), shape in zip(program.inputs.values(), shapes, strict=True):
        values = draws.integers(*rng.choice([(0, 2), (-9, 10), (-(2**40), 2**40)]), shape)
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
    originals += [unpack(path.read_bytes()) for path in sorted(STORED.glob("program-v1*"))]
    words = {"dtype": DTYPES}
    for holder, key in (place for description, _ in originals for place in places(description)):
        is_word = key != "dtype" and (key == "op" or isinstance(holder[key], str))
        if is_word and holder[key] not in words.setdefault(key, []):
            words[key].append(holder[key])
    path = folder / "mutant.burnish"
    for number in range(count):
        description, tensors = rng.choice(originals)
        # Some file systems wait for the disk when a file is written over.
        path.unlink(missing_ok=True)
        path.write_bytes(mutant(rng, description, tensors, words))
        outcome = "refused"
        with contextlib.suppress(bn.FormatError):
            program = bn.load_program(path)
            outcome = _run(rng, program)
            if number % 8 == 0:
                describe(str(path), tensors=True)
        assert not _core.panic_count(), number
        outcomes[outcome if "cases" in description else f"version 1 {outcome}"] += 1
    return outcomes


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    place = Path(sys.argv[3] if sys.argv[3:] else tempfile.mkdtemp())
    print(f"the last file is in {place}", file=sys.stderr)
    print(json.dumps(fuzz(int(sys.argv[1]), int(sys.argv[2]), place)))
