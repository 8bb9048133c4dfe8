"""The programs whose GPU kernels are counted, and their budgets.

A *probe* is one operation. The models' kernels only must not spill.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import burnish as bn
import ours
from burnish import nn
from burnish.nn import functional as F
from sass import Kernel
from workloads import GPT_124M, RESNET_18

# Those of `gpt-124m`.
ROWS, WIDTH, HEADS = 8192, 768, (8, 12, 1024, 64)
# A thread of a matvec decodes this many weights in a turn of its loop.
WEIGHTS = 128
# NVIDIA's assembler spills a few words by choice, where one more group then fits a multiprocessor.
TRADED = 16
PER_TENSOR_OP = "instructions a tensor op"


@dataclass(frozen=True)
class Budget:
    """The most that `measure` may give for each kernel of a kind, on the cards in `archs`."""

    kind: str
    unit: str
    measure: Callable[[Kernel], float]
    most: float
    archs: tuple[int, ...] = (80, 90)


@dataclass(frozen=True)
class Program:
    run: Callable[[], object]
    budgets: tuple[Budget, ...] = ()
    # For BURNISH_GPU_KERNELS.
    kernels: str = "burnish"
    # The bytes that a kernel without tensor ops may spill.
    spills: int = 0


def _blank(shape: tuple[int, ...], dtype: str) -> bn.Tensor:
    """Return a tensor that no kernel has made."""
    return bn.zeros(shape, dtype, device="cpu").to(bn.default_device())


def _call(f: Callable[..., object], *shapes: tuple[int, ...], dtype: str) -> object:
    return bn.jit(f)(*(_blank(shape, dtype) for shape in shapes))


def _step(work: ours.Step) -> object:
    device = bn.default_device()
    return bn.jit(ours.step(work, device))(*ours.inputs(work, device))


def _matvec(scheme: str) -> object:
    with bn.use_device("cpu"):
        layer = bn.quantize(nn.Linear(2048, 2048, bias=False), scheme)
    return layer.to(bn.default_device())(_blank((1, 2048), "float32"))


def _decode(half: str) -> object:
    return _call(
        partial(F.scaled_dot_product_attention, enable_gqa=True),
        (1, 32, 1, 128),
        *[(1, 8, 4096, 128)] * 2,
        dtype=half,
    )


def _with_gradients(f: Callable[..., bn.Tensor]) -> Callable[..., object]:
    """Return a function of a cotangent and then the operands of `f`."""

    def both(dy: bn.Tensor, *operands: bn.Tensor) -> object:
        y, pull = bn.vjp(f, *operands)
        return y, pull(dy)

    return both


def _per_product(kind: str, most: float, archs: tuple[int, ...] = Budget.archs) -> Budget:
    return Budget(kind, PER_TENSOR_OP, Kernel.per_tensor_op, most, archs)


def programs(half: str) -> dict[str, Program]:
    """Return them by name. `half` is the dtype that the device has tensor cores for."""
    rows, image = (ROWS, WIDTH), (256, 28, 28, 128)
    layer = [(ROWS, 4 * WIDTH), rows, (4 * WIDTH, WIDTH)]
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

    def linear(x: bn.Tensor, w: bn.Tensor) -> bn.Tensor:
        return x @ w.T

    def probe(
        f: Callable[..., object],
        shapes: list[tuple[int, ...]],
        *budgets: Budget,
        dtype: str = half,
    ) -> Program:
        return Program(partial(_call, f, *shapes, dtype=dtype), budgets)

    return {
        "add-bfloat16": probe(bn.add, [rows] * 2, element, dtype="bfloat16"),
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
        "batch-norm": probe(lambda x: (x - x.mean((0, 1, 2))) / x.std((0, 1, 2)), [image]),
        "transpose": probe(lambda x: x.T.reshape(-1), [rows]),
        "matmul": probe(_with_gradients(linear), layer, _per_product("pipelined_product", 4)),
        "matmul-burn": replace(
            probe(_with_gradients(linear), layer, _per_product("burn_matmul", 4, archs=(90,))),
            kernels="burn",
        ),
        "convolution": probe(
            _with_gradients(convolve),
            [(256, 128, 28, 28), image, (128, 128, 3, 3)],
            _per_product("pipelined_product", 6),
        ),
        "depthwise": probe(convolve, [image, (128, 1, 3, 3)]),
        "attention": probe(attend, [HEADS] * 3, flash, barriers),
        "attention-backward": probe(lambda dy, *x: bn.vjp(attend, *x)[1](dy), [HEADS] * 4, flash),
        "decoding": Program(partial(_decode, half)),
        **{
            f"matvec-{scheme}": Program(partial(_matvec, scheme), (weight,), spills=TRADED)
            for scheme in ("q4_k", "q4_0", "q8_0")
        },
        "gpt-124m": Program(partial(_step, replace(GPT_124M, dtype=half)), spills=TRADED),
        "resnet-18": Program(
            partial(_step, replace(RESNET_18, batch=256, dtype=half)), spills=TRADED
        ),
    }
