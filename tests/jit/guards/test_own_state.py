"""The proof trusts Burnish's own code, so any state that it keeps has to be accounted for."""

import ast
import re
from pathlib import Path

import burnish as bn
from burnish._guards.known import OWN_STATE

# State that no graph depends on. Any other belongs in `OWN_STATE`.
HARMLESS = {
    # It only collects errors.
    "burnish._errors.tracing",
    "burnish._grads._noted",
    "burnish._transforms.control._nesting",
    "burnish._transforms.gradients._open",
    "burnish._transforms.linearity._transposing",
    "burnish.nn._modes._changed",
}


def state_in(source):
    """Yield the globals that are bound again, or that are local to a thread or a context."""
    kinds = ["threading.local", "ContextVar", *re.findall(r"class (\w+)\(threading.local", source)]
    module = ast.parse(source)
    for node in ast.walk(module):
        yield from node.names if isinstance(node, ast.Global) else ()
    for node in module.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            pairs = zip(
                *(getattr(each, "elts", [each]) for each in (target, node.value)), strict=False
            )
            for name, value in pairs:
                if isinstance(value, ast.Call) and ast.unparse(value.func) in kinds:
                    yield name.id


def test_each_piece_of_global_state_is_guarded_or_known_to_be_harmless():
    root, found = Path(bn.__file__).parent, set()
    for path in root.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if re.search(r"threading\.local|ContextVar|^ +global ", source, re.MULTILINE):
            module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            found |= {f"{module}.{name}" for name in state_in(source)}
    guarded = {f"{module}.{name}" for module, names in OWN_STATE.items() for name in names}
    assert found - guarded == HARMLESS
    for module, names in OWN_STATE.items():
        assert names.keys() <= vars(__import__(module, fromlist=["*"])).keys()
