"""The table covers the public API."""

import inspect

import pytest

import burnish as bn
from nn.function_table import FUNCTIONS
from ops.table import BY_NAME, TABLE


@pytest.fixture
def device():
    """Overrides the fixture that runs each test on every device."""


NOT_OPS = {
    # Transforms
    "grad",
    "vmap",
    "scan",
    "cond",
    "while_loop",
    "checkpoint",
    "custom_vjp",
    "jvp",
    "jacrev",
    "jacfwd",
    "hessian",
    "jit",
    "value_and_grad",
    "vjp",
    # Works on modules, and has its own tests
    "quantize",
    # Devices and set-up
    "autocast",
    "default_device",
    "device_info",
    "devices",
    "empty_cache",
    "get_num_threads",
    "memory_stats",
    "precision",
    "set_default_device",
    "set_num_threads",
    "smoke_test",
    "summary",
    "synchronize",
    "use_device",
    # Timing
    "benchmark",
    "profile",
    # Files
    "export",
    "load",
    "load_program",
    "save",
    # No tensor comes out. They are in tests/arrays/test_array_api.py and test_promotion.py.
    "__array_namespace_info__",
    "broadcast_shapes",
    "can_cast",
    "finfo",
    "iinfo",
    "isdtype",
    "result_type",
    # In tests/arrays/test_exchange.py
    "from_dlpack",
}
NAMESPACES = {"": bn, "linalg.": bn.linalg, "fft.": bn.fft}


@pytest.mark.parametrize("prefix", NAMESPACES, ids=lambda prefix: f"bn.{prefix}")
def test_every_public_op_has_a_row(prefix):
    """A second name for one function needs no row of its own."""
    namespace, covered = NAMESPACES[prefix], {op.function for op in TABLE}
    names = [name for name in namespace.__all__ if prefix + name not in {*BY_NAME, *NOT_OPS}]
    public = {name: getattr(namespace, name) for name in names}
    missing = [name for name, f in public.items() if inspect.isroutine(f) and f not in covered]
    assert not missing, "add a row to ops/table, or list the name in NOT_OPS"


def test_every_layer_function_has_a_row_here_or_in_the_table_of_layers():
    assert not set(bn.nn.functional.__all__) - set(BY_NAME) - set(FUNCTIONS)


def test_rows_and_exemptions_name_public_functions_once():
    public = {prefix + name for prefix, space in NAMESPACES.items() for name in space.__all__}
    public |= {*bn.nn.functional.__all__, "at.set", "at.add"}
    assert len(BY_NAME) == len(TABLE)
    assert not NOT_OPS & set(BY_NAME)
    assert NOT_OPS | set(BY_NAME) <= public
