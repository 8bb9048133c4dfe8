"""The best rate of matrix multiplication that either library reaches on a device."""

from contextlib import suppress
from dataclasses import dataclass

import burnish as bn
import ours
import peers
from timing import Absent, compare, take_turns
from work import Product
from workloads import Peer

# Small products stay in the cache and large ones spread their overhead, so several are tried.
CPU_SIDES, CARD_SIDES = (384, 768, 1024, 1536), (2048, 4096, 8192)
ROUNDS = 7


@dataclass(frozen=True)
class Rate:
    flops_per_second: float
    library: str
    side: int


def measure(dtype: str, device: bn.Device, rounds: int) -> Rate:
    """Return the best single round, since interference only ever lowers a rate."""
    on_card = device.kind != "cpu" and not bn.device_info(device)["software"]
    rates = []
    for size in CARD_SIDES if on_card else CPU_SIDES:
        work = Product.of(size, size, size, dtype)
        sides = {"Burnish": ours.side(work, device)}
        result = sides["Burnish"].result()
        with suppress(Absent):
            sides[Peer.EAGER] = peers.side(Peer.EAGER, work, device)
            compare(result, sides[Peer.EAGER].result(), dtype)
        times = take_turns(list(sides.values()), min(rounds, ROUNDS))
        for library, own in zip(sides, times, strict=True):
            rates.append(Rate(2 * work.cost() / min(own), library, size))
    return max(rates, key=lambda rate: rate.flops_per_second)
