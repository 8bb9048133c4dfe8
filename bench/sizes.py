"""Sizes that change with every call, on the CPU: `python bench/sizes.py`.

Each model trains on batches of which no two have the same sizes: once with a new `jit`, so that all
tracing and compiling counts, then again with every size cached, and then in PyTorch. An exported
MiniLM with a free length is timed beside programs that were exported for one length each.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

import burnish as bn
from timing import SETTLE_SECONDS, Side, compare, take_turns

BATCHES, CLASSES, WORDS, RATE = 200, 10, 2000, 1e-3
ENCODER, LENGTHS = "sentence-transformers/all-MiniLM-L6-v2", (8, 32, 128, 256)

Array = npt.NDArray[Any]


def transformer(nn: Any) -> Any:
    class Transformer(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.embedding, self.head = nn.Embedding(WORDS, 128), nn.Linear(128, CLASSES)
            options = {"dropout": 0.0, "batch_first": True}
            layers = [nn.TransformerEncoderLayer(128, 4, 512, **options) for _ in range(2)]
            self.layers = nn.Sequential(*layers)

        def forward(self, ids: Any) -> Any:
            return self.head(self.layers(self.embedding(ids)).mean(1))

    return Transformer()


def lstm(nn: Any) -> Any:
    class Lstm(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.embedding, self.head = nn.Embedding(WORDS, 64), nn.Linear(128, CLASSES)
            self.lstm = nn.LSTM(64, 128, batch_first=True)

        def forward(self, ids: Any) -> Any:
            return self.head(self.lstm(self.embedding(ids))[0][:, -1])

    return Lstm()


def mlp(nn: Any) -> Any:
    hidden = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(128, CLASSES))


def cnn(nn: Any) -> Any:
    layers = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))


class Work(NamedTuple):
    build: Callable[[Any], Any]
    # The least and the greatest size of each axis.
    ranges: tuple[tuple[int, int], ...]
    takes_ids: bool = False

    def batches(self, seed: int) -> list[tuple[Array, Array]]:
        rng, shapes = np.random.default_rng(seed), dict[tuple[int, ...], None]()
        while len(shapes) < BATCHES:
            shapes[tuple(int(rng.integers(low, high + 1)) for low, high in self.ranges)] = None

        def draw(shape: tuple[int, ...]) -> Array:
            return rng.integers(WORDS, size=shape) if self.takes_ids else rng.random(shape, "f4")

        return [(draw(shape), rng.integers(CLASSES, size=shape[0])) for shape in shapes]


WORKS = {
    "transformer": Work(transformer, ((8, 32), (16, 96)), takes_ids=True),
    "lstm": Work(lstm, ((8, 32), (16, 96)), takes_ids=True),
    "mlp": Work(mlp, ((8, 400), (64, 64))),
    "cnn": Work(cnn, ((8, 32), (3, 3), (32, 64), (32, 64))),
}


def epoch(step: Callable[..., Any], batches: list[Any]) -> tuple[float, list[float]]:
    """Return the milliseconds of a step, and the losses."""
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    losses = [step(x, y).item() for x, y in batches]
    return 1e3 * (time.perf_counter() - start) / len(batches), losses


def train(work: Work, seed: int) -> tuple[float, float, float]:
    """Return the time of a step at new sizes, at cached ones, and in PyTorch."""
    model, peer, arrays = work.build(bn.nn), work.build(torch.nn), work.batches(seed)
    peer.load_state_dict({k: torch.tensor(v.numpy()) for k, v in model.state_dict().items()})
    ours = bn.optim.AdamW(model, RATE)
    theirs = torch.optim.AdamW(peer.parameters(), RATE, fused=True)

    @bn.jit
    def step(x: bn.Tensor, y: bn.Tensor) -> Any:
        loss, grads = bn.value_and_grad(lambda m: bn.nn.functional.cross_entropy(m(x), y))(model)
        ours.update(grads)
        return loss

    def peer_step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        theirs.zero_grad()
        loss = torch.nn.functional.cross_entropy(peer(x), y)
        loss.backward()  # type: ignore[no-untyped-call]
        theirs.step()
        return loss

    batches = [(bn.asarray(x), bn.asarray(y)) for x, y in arrays]
    (new, losses), (cached, _) = epoch(step, batches), epoch(step, batches)
    other, expected = epoch(peer_step, [tuple(map(torch.from_numpy, each)) for each in arrays])
    # Adam divides by gradients that may be mere rounding errors, so the two drift apart.
    compare(losses[:4], expected[:4], "bfloat16")
    return new, cached, other


def queries(rounds: int) -> None:
    model = bn.models.load(ENCODER)

    def embed(ids: bn.Tensor) -> bn.Tensor:
        return bn.nn.functional.normalize(model(ids).mean(axis=1))

    def exported(example: Array, **options: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            bn.export(embed, example, path := Path(folder) / "encoder.burnish", **options)
            return bn.load_program(path)

    ids = np.random.default_rng(0).integers(1000, 2000, (1, max(LENGTHS)))
    free = exported(ids, dynamic_axes={"ids": [1]})
    print(
        "\n| Tokens | Free length | Its first call | Exported for that length |\n|---|---|---|---|"
    )
    for length in LENGTHS:
        x = ids[:, :length]
        programs = free, exported(x, dynamic_batch=False)
        sides = [Side(lambda p=p, x=x: p(x), lambda _: None, np.asarray) for p in programs]  # type: ignore[misc]
        first = sides[0].time(1)
        compare(sides[0].result(), sides[1].result(), "float32")
        own, fixed = map(statistics.median, take_turns(sides, rounds))
        print(f"| {length} | {1e3 * own:.3g} | {1e3 * first:.3g} | {1e3 * fixed:.3g} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {[*WORKS, 'minilm']}; by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    names = arguments.names or [*WORKS, "minilm"]
    bn.set_default_device("cpu")
    torch.set_num_threads(bn.get_num_threads())
    print(f"PyTorch {torch.__version__}, {bn.get_num_threads()} threads, times in ms")
    print("| Model | New sizes | Cached sizes | New / cached | PyTorch | PyTorch / new |")
    print("|---|---|---|---|---|---|")
    for name in [name for name in names if name != "minilm"]:
        rounds = [train(WORKS[name], seed) for seed in range(arguments.rounds)]
        rows = [(new, cached, new / cached, other, other / new) for new, cached, other in rounds]
        print(f"| `{name}` | {' | '.join(f'{x:.3g}' for x in np.median(rows, 0))} |", flush=True)
    if "minilm" in names:
        queries(arguments.rounds + 4)


if __name__ == "__main__":
    main()
