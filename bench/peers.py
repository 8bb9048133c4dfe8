"""Making a peer's side. PyTorch and JAX are imported only by a run that needs them."""

import os
from importlib.util import find_spec

import burnish as bn
import ours
from cards import LIBRARIES, same_card
from timing import Absent, Side
from work import Work
from workloads import Peer


def side(peer: Peer, work: Work, device: bn.Device) -> Side:
    """Return a side that has yet to make an update, or raise `Absent`."""
    if peer is Peer.OWN_CUDA:
        return _own_cuda(work, device)
    if peer is Peer.JAX:
        if not find_spec("jax"):
            raise Absent("JAX is not installed")
        import jax_peer

        return jax_peer.side(work, device)
    import torch_peer

    return torch_peer.side(peer, work, device)


def _own_cuda(work: Work, device: bn.Device) -> Side:
    if os.environ.get(LIBRARIES) != "none":
        raise Absent(f"{LIBRARIES} is not none, and the peer is the portable kernels")
    cards = [each for each in bn.devices() if each.kind == "cuda"]
    names = [bn.device_info(card)["name"] for card in cards]
    return ours.side(work, cards[same_card(device, names)])
