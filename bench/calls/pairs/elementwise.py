"""Elementwise calls. Those of the op table take their operands' values from its rows."""

from calls.pair import Pair, alike, unlike
from calls.table import ELEMENTWISE, Op, X, arrays

# The peer's function, where it is not PyTorch's of the same name.
_PEERS = {
    "bitwise_count": "np.bitwise_count",
    "bitwise_invert": "torch.bitwise_not",
    "cbrt": "np.cbrt",
    "clip": "torch.clamp",
    "equal": "torch.eq",
    "stop_gradient": "torch.detach",
}
# Rows whose own operands would give the peer nothing to do, or are not ones that it takes.
_SPELLED_OUT = {
    "bn.real(z)": "torch.real(z)",
    "bn.imag(z)": "torch.imag(z)",
    "bn.conj(z)": "torch.conj_physical(z)",
    "bn.angle(z)": "torch.angle(z)",
    "bn.population_count(naturals)": "np.bitwise_count(naturals)",
    "bn.clz(naturals)": "32 - np.frexp(naturals)[1]",
}


def _of_row(op: Op) -> Pair:
    operands = op.sized(1).operands
    if arrays.FLOAT32 not in op.dtypes:
        operands = [X(values=operand.values, dtype=arrays.INT32) for operand in operands]
    elements = dict(zip(("x", "y", "other"), operands, strict=False))
    function = f"bn.{op.name}" if op.name != "relu" else "F.relu"
    peer, arguments = _PEERS.get(op.name, f"torch.{op.name}"), f"({', '.join(elements)})"
    return Pair(function + arguments, peer + arguments, elements=elements)


_spelled_out = unlike(_SPELLED_OUT)
PAIRS = [
    *(_of_row(op) for op in ELEMENTWISE if not any(op.name in p.ops for p in _spelled_out)),
    *_spelled_out,
    # Operators, with numbers and broadcast operands
    *alike("x + y", "x * y", "-x", "x + 1", "2.5 * x", "1 - x", "x / 3", "1 / positive", "x > 0"),
    *alike("x ** 2", "x ** 3", "positive ** 0.5", "positive ** -1", "positive ** 1.7", "2 ** x"),
    *alike("x % 1.5", "x // 1.5", "x + row", "x * column", "column * row", "x * scalar"),
    *alike("x * mask", "mask & ~mask", "out += y", "out *= -1", "z * z", "bn.abs(z)", "bn.exp(z)"),
    *alike("ints + ints", "ints * 3", "ints % 7", "ints // 7", "ints ** 2", "ints == 3"),
    *alike("bn.where(mask, x, 0.0)", "bn.clip(x, -1, 1)", "bn.round(x, decimals=1)"),
    Pair("bn.maximum(x, 0.5)", "torch.clamp_min(x, 0.5)"),
]
