"""A network with its optimizer, in Burnish and in PyTorch."""

from collections.abc import Callable
from typing import Any

import burnish as bn
import networks
from networks import in_burnish
from networks.network import ADAM_RATE, SGD_RATE, Array, Batch, Network


def our_network(name: str, seed: int) -> Network:
    bn.random.seed(seed)
    return networks.build(name, seed, in_burnish)


def weights_of(network: Network) -> dict[str, Array]:
    return {name: weight.numpy() for name, weight in network.model.state_dict().items()}


def their_network(name: str, seed: int, weights: dict[str, Array] | None) -> Network:
    """PyTorch is imported only by a run that needs it."""
    import torch

    from networks import in_torch

    torch.set_num_threads(bn.get_num_threads())
    network = networks.build(name, seed, in_torch)
    if weights is not None:
        network.model.load_state_dict({key: torch.from_numpy(w) for key, w in weights.items()})
    return network


class Ours:
    def __init__(self, name: str, seed: int, compiled: bool) -> None:
        self.network = our_network(name, seed)
        model, loss = self.network.model, self.network.loss
        sparse = self.network.sparse
        self.opt = opt = (
            bn.optim.SGD(model, SGD_RATE) if sparse else bn.optim.AdamW(model, ADAM_RATE)
        )

        def step(*batch: bn.Tensor) -> Any:
            value, grads = bn.value_and_grad(loss)(model, *batch)
            opt.update(grads)
            return value

        self.step: Callable[..., Any] = bn.jit(step) if compiled else step

    def tensors(self, batch: Batch) -> list[bn.Tensor]:
        return [bn.asarray(each) for each in batch]

    def weights(self) -> dict[str, Array]:
        return weights_of(self.network)

    def mean_gradients(self) -> dict[str, Array]:
        """Return Adam's first moments."""
        state = self.opt.state_dict()["state"]
        return {name: slots["exp_avg"].numpy() for name, slots in state.items()}


class Theirs:
    """Eager PyTorch, with its fused AdamW. It starts from `weights`, or else from its own."""

    def __init__(self, name: str, seed: int, weights: dict[str, Array] | None) -> None:
        import torch

        self.network = their_network(name, seed, weights)
        model = self.network.model
        if self.network.sparse:
            for each in model.modules():
                if isinstance(each, torch.nn.Embedding):
                    each.sparse = True
            self.opt = torch.optim.SGD(model.parameters(), SGD_RATE)
        else:
            self.opt = torch.optim.AdamW(model.parameters(), ADAM_RATE, fused=True)

    def step(self, *batch: Any) -> Any:
        self.opt.zero_grad()
        loss = self.network.loss(self.network.model, *batch)
        loss.backward()
        self.opt.step()
        return loss.detach()

    def tensors(self, batch: Batch) -> list[Any]:
        import torch

        return [torch.tensor(each) for each in batch]

    def weights(self) -> dict[str, Array]:
        return {name: w.numpy().copy() for name, w in self.network.model.state_dict().items()}

    def mean_gradients(self) -> dict[str, Array]:
        state, parameters = self.opt.state, self.network.model.named_parameters()
        return {name: state[p]["exp_avg"].numpy() for name, p in parameters if p in state}


Trainer = Ours | Theirs
