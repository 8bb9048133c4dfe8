"""The workloads of a GPU, their peers and their targets. The CPU runs them with no targets."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from models import Cnn, Gpt, Mlp, ResNet
from variants import variant
from work import Formula, Product, Step, Work

SEED = 0
LARGE = 1 << 24
# The target of a ratio that has to be known, whatever it is.
MEASURED = 0.0

MLP = Step(Mlp((784, 256, 128, 10)), batch=128)
CNN = Step(Cnn(side=28, channels=(1, 32, 64), kernels=(3, 3), hidden=128, classes=10), batch=64)
GPT_SMALL = Step(Gpt(depth=4, heads=4, head_size=64, classes=256, length=128), batch=8)
GPT_124M = Step(Gpt(depth=12, heads=12, head_size=64, classes=50304, length=1024), 8, "bfloat16")
RESNET_18 = Step(ResNet(224, 7, (64, 128, 256, 512), (2, 2, 2, 2), (3, 3, 3, 3), 1000), batch=16)


class Peer(StrEnum):
    EAGER = "PyTorch"
    COMPILED = "torch.compile"
    GRAPH = "PyTorch CUDA graph"
    JAX = "jax.jit"
    OWN_CUDA = "Burnish on CUDA"


@dataclass(frozen=True)
class Goal:
    """The least ratio that is wanted, if any, against a peer."""

    target: float | None
    peer: Peer = Peer.EAGER


@dataclass(frozen=True)
class Workload:
    name: str
    work: Work
    goals: tuple[Goal, ...]
    # For a step, whether its peak memory is wanted to be no more than PyTorch's.
    memory_is_limited: bool = False
    # For a variant, the name of the workload that it was drawn from.
    original: str | None = None


def workloads(kind: str, seed: int = SEED) -> list[Workload]:
    """Return what is measured on a kind of device, with each variant after its original."""
    found = []
    for each in _formulas(kind) + _steps(kind):
        work = variant(each.work, f"{seed} {each.name}")
        found += [each, replace(each, name=f"{each.name}-variant", work=work, original=each.name)]
    return found


def _softmax(xp: Any, a: Any) -> Any:
    return xp.nn.functional.softmax(a, -1)


def _chain(xp: Any, a: Any) -> Any:
    return xp.tanh(a * 0.5 + 1) * xp.exp(-a * a) + a


def _formulas(kind: str) -> list[Workload]:
    def formula(name: str, work: Formula, on_cuda: float | None = None) -> Workload:
        peer = Peer.JAX if work.compiled else Peer.EAGER
        return Workload(name, work, (Goal(on_cuda if kind == "cuda" else None, peer),))

    vector, side = ((LARGE,),), 1024 if kind == "cpu" else 4096
    halves = formula("matmul-bfloat16", Product.of(side, side, side, "bfloat16"), on_cuda=0.95)
    return [
        formula("small-op", Formula(lambda _, a: a + a, ((16,),))),
        formula("add", Formula(lambda _, a, b: a + b, vector * 2), on_cuda=1),
        formula("exp", Formula(lambda xp, a: xp.exp(a), vector), on_cuda=1),
        formula("softmax", Formula(_softmax, ((LARGE // 1024, 1024),)), on_cuda=1),
        formula("sum", Formula(lambda xp, a: xp.sum(a), vector)),
        formula("matmul", Product.of(side, side, side), on_cuda=0.95),
        *([] if kind == "cpu" else [halves]),
        formula("chain", Formula(_chain, vector, compiled=True), on_cuda=1),
    ]


def _steps(kind: str) -> list[Workload]:
    if kind == "cpu":
        named = {"mlp": MLP, "cnn": CNN, "gpt-small": GPT_SMALL, "resnet-18": RESNET_18}
        return [Workload(name, work, (Goal(None),)) for name, work in named.items()]
    small = Goal(4), Goal(1.1, Peer.GRAPH)
    large = Goal(1.1), Goal(MEASURED, Peer.COMPILED)
    resnet = replace(RESNET_18, batch=256, dtype="bfloat16")
    steps = [
        Workload("mlp", MLP, small),
        Workload("cnn", CNN, small),
        Workload("gpt-small", GPT_SMALL, (Goal(2), Goal(1, Peer.GRAPH))),
        Workload("gpt-124m", GPT_124M, large, memory_is_limited=True),
        Workload("resnet-18", resnet, large, memory_is_limited=True),
    ]
    if kind == "cuda":
        return steps
    goal = Goal(0.7, Peer.OWN_CUDA) if kind == "vulkan" else Goal(None)
    return [Workload(each.name, each.work, (goal,)) for each in steps]
