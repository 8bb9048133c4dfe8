"""Time `Batcher` beside itself with batches of one, and put `burnish serve` under a long load.

Every caller waits for an answer before it sends its next request, and every answer is compared
with NumPy's for that request. The exit status is 1 if one is wrong or lost, or with `--strict` if a
target is missed.
"""

import argparse
import asyncio
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

import burnish as bn
from burnish import nn
from timing import Crashed, Mismatch, compare

Array = npt.NDArray[Any]

CALLERS = 32
WIDTHS = (2048,) * 5
# The least that batching is wanted to multiply the throughput by.
TARGET = 3.0
# The model behind HTTP is small, so that the server is what is measured.
HTTP_WIDTHS = (64, 256, 256, 10)
# Memory is flat if it grows by no more than this after the first tenth of the requests.
FLAT_MIB = 4.0
# The seconds after which an answer counts as lost.
PATIENCE = 60


@dataclass(frozen=True)
class Load:
    seconds: float
    latencies: list[float]

    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    def cells(self) -> list[str]:
        median, tail = np.percentile(self.latencies, [50, 99]) * 1e3
        return [f"{self.rate():,.0f}", f"{median:.1f} ms", f"{tail:.1f} ms"]


def mlp(widths: tuple[int, ...], device: bn.Device) -> tuple[nn.Module, Callable[[Array], Array]]:
    """Return a model, and the same in NumPy."""
    bn.random.seed(0)
    layers = [nn.Linear(*sizes) for sizes in itertools.pairwise(widths)]
    weights = [(layer.weight.numpy(), layer.bias.numpy()) for layer in layers]

    def oracle(x: Array) -> Array:
        for weight, bias in weights[:-1]:
            x = np.maximum(x @ weight.T + bias, 0)
        return x @ weights[-1][0].T + weights[-1][1]

    model = nn.Sequential(*[each for layer in layers for each in (layer, nn.ReLU())][:-1])
    return model.to(device), oracle


def examples(count: int, width: int) -> Array:
    return np.random.default_rng(0).standard_normal((count, width), np.float32)


def call_batcher(batcher: bn.serve.Batcher, x: Array, expected: Array) -> Load:
    """Send the rows of `x` from `CALLERS` threads."""
    answers: list[Any] = [None] * len(x)
    latencies = [0.0] * len(x)

    def caller(first: int) -> None:
        for i in range(first, len(x), CALLERS):
            sent = time.perf_counter()
            answers[i] = batcher.submit(x[i]).result(PATIENCE)
            latencies[i] = time.perf_counter() - sent

    with ThreadPoolExecutor(CALLERS) as pool:
        start = time.perf_counter()
        list(pool.map(caller, range(CALLERS)))
        seconds = time.perf_counter() - start
    compare(np.stack(answers), expected, "float32")
    return Load(seconds, latencies)


def measure_batcher(device: bn.Device, rounds: int) -> list[Load]:
    """Return the median round with batches of one, and with the default. They take turns."""
    model, oracle = mlp(WIDTHS, device)
    x = examples(32 * CALLERS, WIDTHS[0])
    expected = oracle(x)
    with bn.serve.Batcher(model, 1) as single, bn.serve.Batcher(model) as batched:
        sides = [(single, 8 * CALLERS), (batched, len(x))]
        loads = [
            [call_batcher(batcher, x[:count], expected[:count]) for batcher, count in sides]
            for _ in range(1 + rounds)
        ]
    # The first round compiles.
    return [sorted(own, key=Load.rate)[rounds // 2] for own in zip(*loads[1:], strict=True)]


@contextmanager
def launched(source: object, *flags: object) -> Iterator[int]:
    """Run `burnish serve`, and give its port."""
    command = [sys.executable, "-m", "burnish", "serve", *map(str, (source, "--port", 0, *flags))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        watchdog = threading.Timer(PATIENCE, process.kill)
        watchdog.start()
        try:
            line = process.stdout.readline()
            watchdog.cancel()
            if not line:
                raise Crashed("the server did not start")
            yield int(line.rpartition(":")[2])
            process.terminate()
            process.wait(PATIENCE)
        finally:
            watchdog.cancel()
            process.kill()


@contextmanager
def server(model: nn.Module, device: bn.Device) -> Iterator[int]:
    """Serve a model as a program, with the command's defaults."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mlp.burnish")
        example = bn.zeros((2, HTTP_WIDTHS[0]), device=device)
        bn.export(model, (example,), path, input_names=["x"], output_names=["y"])
        with launched(path, "--device", device) as port:
            yield port


def scrape(port: int) -> dict[str, float]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE) as response:
        lines = [line.split() for line in response.read().decode().splitlines()]
    return {words[0]: float(words[1]) for words in lines if words[0] != "#"}


def request(number: int, row: Array) -> bytes:
    """Return what tritonclient would send. That client costs more than the server does."""
    tensor = {"name": "x", "shape": [1, len(row)], "datatype": "FP32"}
    inputs = [tensor | {"parameters": {"binary_data_size": row.nbytes}}]
    message = {"id": str(number), "inputs": inputs, "parameters": {"binary_data_output": True}}
    text = json.dumps(message)
    head = (
        "POST /v2/models/mlp/infer HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Length: {len(text) + row.nbytes}\r\n"
        f"Inference-Header-Content-Length: {len(text)}\r\n\r\n"
    )
    return (head + text).encode() + row.tobytes()


async def receive(reader: asyncio.StreamReader, number: int) -> Array:
    status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    body = await reader.readexactly(int(headers["content-length"]))
    if status.split()[1] != "200":
        raise Mismatch(f"request {number} got {status}: {body!r}")
    length = int(headers["inference-header-content-length"])
    if (other := json.loads(body[:length])["id"]) != str(number):
        raise Mismatch(f"request {number} got the answer to {other}")
    return np.frombuffer(body, np.float32, offset=length)


async def call_server(port: int, x: Array, expected: Array) -> tuple[Load, list[float]]:
    """Send the rows of `x` on `CALLERS` connections. Also return the MiB after each tenth."""
    answers, numbers = np.full_like(expected, np.nan), iter(range(len(x)))
    latencies: list[float] = []
    memory: list[float] = []

    async def caller() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            for i in numbers:
                data, sent = request(i, x[i]), time.perf_counter()
                writer.write(data)
                answers[i] = await asyncio.wait_for(receive(reader, i), PATIENCE)
                latencies.append(time.perf_counter() - sent)
                if len(latencies) % (len(x) // 10) == 0:
                    # Prometheus's client reports it only where there is /proc.
                    metrics = await asyncio.to_thread(scrape, port)
                    memory.append(metrics.get("process_resident_memory_bytes", np.nan) / 2**20)
        finally:
            writer.close()

    start = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    seconds = time.perf_counter() - start
    compare(answers, expected, "float32")
    return Load(seconds, latencies), memory


def measure_server(device: bn.Device, count: int) -> tuple[Load, list[float], float]:
    """Return the load, the server's memory over time, and the mean size of its batches."""
    model, oracle = mlp(HTTP_WIDTHS, device)
    x = examples(count, HTTP_WIDTHS[0])
    with server(model, device) as port:
        load, memory = asyncio.run(call_server(port, x, oracle(x)))
        metrics = scrape(port)
    if (counted := metrics['burnish_requests_total{status="200"}']) != count:
        raise Mismatch(f"the server counted {counted:.0f} answers to {count} requests")
    return load, memory, metrics["burnish_batch_rows_sum"] / metrics["burnish_batch_rows_count"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda, vulkan or metal, or cuda:1")
    parser.add_argument("--rounds", type=int, default=5, help="how often each batcher is timed")
    parser.add_argument("--requests", type=int, default=100_000, help="how many go over HTTP")
    parser.add_argument("--strict", action="store_true", help="also fail if a target is missed")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.requests < 10:
        parser.error("--rounds must be at least 1, and --requests at least 10")
    try:
        device = bn.Device(arguments.device)
    except bn.BurnishError as error:
        parser.error(error.reason)
    try:
        single, batched = measure_batcher(device, arguments.rounds)
        http, memory, rows = measure_server(device, arguments.requests)
    except (Mismatch, Crashed, bn.BurnishError, OSError, EOFError) as error:
        print(f"Failed: {type(error).__name__}: {error}", file=sys.stderr)
        return 1

    ratio = batched.rate() / single.rate()
    is_fast, is_flat = ratio >= TARGET, bool(np.max(memory) - memory[0] <= FLAT_MIB)
    gain = f"{ratio:.1f} times; target {TARGET:g}{', missed' * (not is_fast)}"
    held = f"{memory[0]:.1f} to {memory[-1]:.1f} MiB, {'flat' if is_flat else 'not flat'}"
    print("\n| Load | Requests a second | Median | 99th percentile | Result |\n" + "|---" * 5 + "|")
    for cells in (
        ["`Batcher(mlp, max_batch_size=1)`", *single.cells(), ""],
        ["`Batcher(mlp)`", *batched.cells(), gain],
        [f"`burnish serve`, {len(http.latencies):,} requests", *http.cells(), held],
    ):
        print(f"| {' | '.join(cells)} |")
    print(f"\nEvery answer was right. The server's batches had {rows:.1f} rows on average.")
    print("Its resident MiB after each tenth:", *(f"{each:.1f}" for each in memory))
    return int(arguments.strict and not (is_fast and is_flat))


if __name__ == "__main__":
    sys.exit(main())
