"""Each workload in PyTorch: eager, under `torch.compile`, or under a CUDA graph."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

# The first optimizer would import this, and its memory would count as the step's.
import torch._dynamo

import burnish as bn
import ours
from cards import same_card
from timing import Absent, Side
from work import Step, Work
from workloads import Peer


class Trainer:
    """A model with PyTorch's own initial weights, and its optimizer. A call is a step."""

    def __init__(self, work: Step, place: torch.device, capturable: bool = False) -> None:
        self.model = work.model.build(torch.nn).to(place)
        parameters = self.model.parameters()
        self.opt = torch.optim.Adam(parameters, lr=work.lr, fused=True, capturable=capturable)
        autocast = partial(torch.autocast, place.type, getattr(torch, work.dtype))
        context, model = nullcontext if work.dtype == "float32" else autocast, self.model

        def loss(x: torch.Tensor, y: torch.Tensor) -> Any:
            with context():
                return torch.nn.functional.cross_entropy(model(x), y)

        self.loss = loss

    def __call__(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        self.opt.zero_grad()
        loss = self.loss(x, y)
        loss.backward()
        self.opt.step()
        return loss.detach()

    def restart(self, work: Step) -> None:
        """Start from Burnish's weights. It works in place, since a graph holds the addresses."""
        weights = ours.initial_weights(work)
        self.model.load_state_dict({name: torch.from_numpy(w) for name, w in weights.items()})
        for state in self.opt.state.values():
            for tensor in state.values():
                tensor.zero_()


class _Graphed:
    """A step that is replayed from a CUDA graph."""

    def __init__(self, trainer: Trainer, arrays: list[torch.Tensor]) -> None:
        # A graph does not keep alive the tensors that it reads.
        self._kept = trainer, arrays
        with torch.cuda.device(arrays[0].device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            # Adam's state and the libraries' workspaces have to exist before the capture.
            with torch.cuda.stream(stream):
                for _ in range(3):
                    trainer(*arrays)
            torch.cuda.current_stream().wait_stream(stream)
            trainer.opt.zero_grad()
            self._graph = torch.cuda.CUDAGraph()
            # In the default mode, a call from one of Burnish's threads could end the capture.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._loss = trainer(*arrays)

    def __call__(self) -> torch.Tensor:
        self._graph.replay()
        return self._loss


def _compiled(trainer: Trainer, arrays: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Compile the forward and backward passes. The fused Adam is one kernel already."""
    # Earlier workloads would otherwise count as recompilations of the same function.
    torch.compiler.reset()
    # With `fullgraph`, it fails where it would have run a part eagerly.
    trainer.loss = torch.compile(trainer.loss, fullgraph=True, dynamic=False)
    trainer(*arrays)
    return partial(trainer, *arrays)


def place_of(device: bn.Device) -> torch.device:
    if device.kind == "cpu":
        return torch.device("cpu")
    if device.kind == "metal" and torch.backends.mps.is_available():
        return torch.device("mps")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = [torch.cuda.get_device_name(index) for index in range(count)]
    return torch.device("cuda", same_card(device, names))


def inputs(work: Work, place: torch.device) -> list[torch.Tensor]:
    # JAX takes every core that the process may use, as Burnish does. PyTorch is told to.
    torch.set_num_threads(bn.get_num_threads())
    arrays = [torch.tensor(array, device=place) for array in work.arrays()]
    return arrays if isinstance(work, Step) else [x.to(getattr(torch, work.dtype)) for x in arrays]


def side(peer: Peer, work: Work, device: bn.Device) -> Side:
    place = place_of(device)
    arrays = inputs(work, place)
    if isinstance(work, Step):
        call = _step(peer, work, arrays)
    else:
        call = partial(work.function, torch, *arrays)
    waits = {"cuda": partial(torch.cuda.synchronize, place), "mps": torch.mps.synchronize}
    wait = waits.get(place.type, lambda: None)
    wait()
    return Side(call, lambda _: wait(), lambda result: result.cpu().float().numpy())


def _step(peer: Peer, work: Step, arrays: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
    trainer = Trainer(work, arrays[0].device, capturable=peer is Peer.GRAPH)
    call: Callable[[], torch.Tensor] = partial(trainer, *arrays)
    if peer is not Peer.EAGER:
        try:
            call = (_Graphed if peer is Peer.GRAPH else _compiled)(trainer, arrays)
        # A missing compiler or a refused capture has no one type of error.
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:100]
            raise Absent(f"{type(error).__name__}: {reason}") from error
    trainer.restart(work)
    return call


def release_memory() -> None:
    torch.compiler.reset()
    torch.cuda.empty_cache()
