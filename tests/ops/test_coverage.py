"""The table covers the public API."""

import inspect

import pytest

import burnish as bn
from ops.table import BY_NAME, TABLE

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
    # Devices and set-up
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
    # Files
    "load",
    "save",
    # No tensor comes out, or a random one
    "dropout",
    "result_type",
}
NAMESPACES = [bn, bn.nn.functional]


@pytest.mark.parametrize("namespace", NAMESPACES, ids=lambda namespace: namespace.__name__)
def test_every_public_op_has_a_row(namespace):
    covered = {op.function for op in TABLE}
    public = {name: getattr(namespace, name) for name in set(namespace.__all__) - NOT_OPS}
    missing = [name for name, f in public.items() if inspect.isroutine(f) and f not in covered]
    assert not missing, "add a row to ops/table, or list the name in NOT_OPS"


def test_rows_and_exemptions_name_public_functions_once():
    public = {name for namespace in NAMESPACES for name in namespace.__all__}
    assert len(BY_NAME) == len(TABLE)
    assert not NOT_OPS & set(BY_NAME)
    assert NOT_OPS | set(BY_NAME) <= public
