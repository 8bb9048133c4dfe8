"""Count the registers, spills and instructions of the CUDA kernels, with no card.

    python bench/machine_code.py [--only NAME ...] [--arch 80 90] [--folder FOLDER]

Each program runs on the tests' simulated driver, whose kernels do nothing, and NVRTC compiles what
it launched. A *probe* is one operation with a budget; the exit status says whether all are met.
The models' kernels must not spill.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import burnish as bn
import ours
from burnish import nn
from burnish.nn import functional as F
from report import Report
from sass import Kernel, compile_kernel
from workloads import GPT_124M, RESNET_18

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from gpu import simulator

# Those of `gpt-124m`.
ROWS, WIDTH, HEADS = 8192, 768, (8, 12, 1024, 64)
# A thread of a matvec decodes this many weights in a turn of its loop.
WEIGHTS = 128


@dataclass(frozen=True)
class Budget:
    """The most that `measure` may give for each kernel of a kind."""

    kind: str
    unit: str
    measure: Callable[[Kernel], float]
    most: float


@dataclass(frozen=True)
class Program:
    run: Callable[[], object]
    budgets: tuple[Budget, ...] = ()


def _blank(shape: tuple[int, ...], dtype: str) -> bn.Tensor:
    """Return a tensor that no kernel has made."""
    return bn.zeros(shape, dtype, device="cpu").to(bn.default_device())


def _call(f: Callable[..., object], *shapes: tuple[int, ...], dtype: str = "bfloat16") -> object:
    return bn.jit(f)(*(_blank(shape, dtype) for shape in shapes))


def _step(work: ours.Step) -> object:
    return ours.side(work, bn.default_device()).call()


def _matvec(scheme: str) -> object:
    with bn.use_device("cpu"):
        layer = bn.quantize(nn.Linear(2048, 2048, bias=False), scheme)
    return layer.to(bn.default_device())(_blank((1, 2048), "float32"))


def _decode() -> object:
    return _call(
        partial(F.scaled_dot_product_attention, enable_gqa=True),
        (1, 32, 1, 128),
        *[(1, 8, 4096, 128)] * 2,
    )


def _per_product(kind: str, most: float) -> Budget:
    return Budget(kind, "instructions a tensor op", Kernel.per_tensor_op, most)


def _programs() -> dict[str, Program]:
    rows, image = (ROWS, WIDTH), (256, 28, 28, 128)
    element = Budget("map", "instructions an element", lambda it: 2 * len(it.code) / it.stored(), 6)
    # Each of the row's elements is stored once, and the gain is as large as the row.
    reads = partial(Budget, "reduce", "reads of the row")
    weight = Budget(
        "quantized_dots", "instructions a weight", lambda it: len(it.loop()) / WEIGHTS, 5
    )
    flash = _per_product("flash_attention", 10)
    barriers = Budget(flash.kind, "barriers a tile", lambda it: it.loop().count("BAR"), 3)
    attend = partial(F.scaled_dot_product_attention, is_causal=True)

    def convolve(x: bn.Tensor, w: bn.Tensor) -> bn.Tensor:
        return F.conv2d(x.transpose(0, 3, 1, 2), w, padding=1, groups=image[3] // w.shape[1])

    def probe(
        f: Callable[..., object],
        shapes: list[tuple[int, ...]],
        *budgets: Budget,
        dtype: str = "bfloat16",
    ) -> Program:
        return Program(partial(_call, f, *shapes, dtype=dtype), budgets)

    return {
        "add-bfloat16": probe(bn.add, [rows] * 2, element),
        "add-float16": probe(bn.add, [rows] * 2, element, dtype="float16"),
        "softmax": probe(
            lambda x: F.softmax(x, -1),
            [(ROWS, 4096)],
            reads(lambda it: it.loaded() / it.stored(), 1),
        ),
        "layer-norm": probe(
            lambda x, gain: F.layer_norm(x, (WIDTH,), gain),
            [rows, (WIDTH,)],
            reads(lambda it: it.loaded() / it.stored() - 1, 1),
        ),
        "transpose": probe(lambda x: x.T.reshape(-1), [rows]),
        "matmul": probe(bn.matmul, [rows, (WIDTH, 4 * WIDTH)], _per_product("product", 4)),
        "convolution": probe(convolve, [image, (128, 128, 3, 3)], _per_product("product", 6)),
        "depthwise": probe(convolve, [image, (128, 1, 3, 3)]),
        "attention": probe(attend, [HEADS] * 3, flash, barriers),
        "attention-backward": probe(lambda dy, *x: bn.vjp(attend, *x)[1](dy), [HEADS] * 4, flash),
        "decoding": Program(_decode),
        **{
            f"matvec-{scheme}": Program(partial(_matvec, scheme), (weight,))
            for scheme in ("q4_k", "q4_0", "q8_0")
        },
        "gpt-124m": Program(partial(_step, GPT_124M)),
        "resnet-18": Program(partial(_step, replace(RESNET_18, batch=256, dtype="bfloat16"))),
    }


def sources(name: str, folder: Path) -> list[Path]:
    """Run a program on the simulated driver, and return the files of its kernels."""
    environment = simulator.build(folder / "simulator", run=0, fill=0, memory=80 << 30, arch=80)
    kernels = folder / name
    for stale in kernels.glob("*.cu"):
        stale.unlink()
    environment |= {
        "PYTHONPATH": os.pathsep.join([str(folder / "simulator"), *sys.path]),
        "BURNISH_DEVICE": "cuda",
        "BURNISH_CUDA_LIBRARIES": "none",
        "BURNISH_GPU_LIMITS": "no-trials",
        "BURNISH_KERNEL_DIR": str(kernels),
    }
    subprocess.run([sys.executable, __file__, "--launch", name], env=environment, check=True)
    return sorted(kernels.glob("*.cu"))


def check(report: Report, name: str, program: Program, kernels: list[Kernel]) -> None:
    for kernel in kernels:
        budgets = [budget for budget in program.budgets if budget.kind == kernel.kind]
        figures = [(budget, budget.measure(kernel)) for budget in budgets]
        verdicts = (
            report.verdict(
                name, f"{figure:.3g} {budget.unit}, of {budget.most}", figure <= budget.most
            )
            for budget, figure in figures
        )
        spills = report.verdict(
            f"{name} ({kernel.kind} spills)", str(kernel.spills), not kernel.spills
        )
        report.row(
            f"`{name}`",
            kernel.kind,
            f"sm_{kernel.arch}",
            kernel.registers,
            spills,
            len(kernel.code),
            "; ".join(verdicts),
        )
    if absent := {budget.kind for budget in program.budgets} - {kernel.kind for kernel in kernels}:
        report.failed.append(f"{name} launched no kernel of the kind {', '.join(absent)}")


def main() -> int:
    programs = _programs()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=programs, default=programs, metavar="NAME")
    parser.add_argument("--arch", nargs="+", type=int, default=[80, 90])
    parser.add_argument("--folder", type=Path, help="keeps the sources and the machine code")
    parser.add_argument("--launch", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        programs[options.launch].run()
        bn.synchronize()
        return 0
    report = Report()
    report.table(
        "Program", "Kernel", "Card", "Registers", "Spilled bytes", "Instructions", "Budget"
    )
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        for name in options.only:
            files = sources(name, (options.folder or Path(scratch)).resolve())
            jobs = [
                pool.submit(compile_kernel, file, arch) for file in files for arch in options.arch
            ]
            check(report, name, programs[name], [job.result() for job in jobs])
    report.missed = list(dict.fromkeys(report.missed))
    return report.finish(strict=True)


if __name__ == "__main__":
    sys.exit(main())
