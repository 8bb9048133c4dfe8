"""Moving many tensors as a few flat ones, each of which sets off as soon as it is computed."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish.distributed._link import Array
from burnish.distributed._notes import Note
from burnish.distributed._world import World

# A bucket is closed once it has this many bytes.
BUCKET_BYTES = 16 << 20
# Between hosts the first is smaller, to put the network to work early. On one host a transfer is
# work for the same cores, and a cut in the backward pass would gain nothing.
FIRST_BUCKET_BYTES = 1 << 20


def exchange(world: World, note: Note, kind: str, root: int, leaves: list[Tensor]) -> list[Tensor]:
    """Return the leaves after a `"sum"`, `"min"`, `"max"`, `"broadcast"` or `"gather"`.

    Each bucket but the last is handed to the link's thread by a call of its own, and the token
    chains those calls. The compiler runs everything as late as it can, so each call comes right
    after what its bucket needs, and the rest of a backward pass runs while that bucket travels.
    """
    rows = (world.link.size,) if kind == "gather" else ()
    groups = _grouped(leaves, FIRST_BUCKET_BYTES if world.has_several_hosts else BUCKET_BYTES)
    flats = [_flat([leaves[index] for index in group]) for group in groups]
    likes = [_core.broadcast_to(flat, (*rows, flat.size)) for flat in flats]
    transfer, token = _Transfer(world, note, kind, root), world.token
    for part, flat in enumerate(flats[:-1]):
        [token] = _core.host_call(note.op, partial(transfer.start, part), [token, flat], [token])
    finish = partial(transfer.finish, max(len(flats) - 1, 0))
    token, *arrived = _core.host_call(note.op, finish, [token, *flats[-1:]], [token, *likes])
    world.token.assign(token)

    results = {}
    for group, flat in zip(groups, arrived, strict=True):
        start = 0
        for index in group:
            results[index] = flat[..., start : start + leaves[index].size]
            start += leaves[index].size
    return [
        results[index].reshape(rows + x.shape) if x.size else _core.broadcast_to(x, rows + x.shape)
        for index, x in enumerate(leaves)
    ]


def _grouped(leaves: list[Tensor], first_limit: int) -> list[list[int]]:
    """Return each bucket's leaves. The last come first, as a backward pass makes gradients."""
    closed: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for index, x in reversed(list(enumerate(leaves))):
        if x.size:
            group, size = filling.pop((x.dtype, x.device), ([], 0))
            group.append(index)
            if size + x.nbytes >= (BUCKET_BYTES if closed else first_limit):
                closed.append(group)
            else:
                filling[x.dtype, x.device] = group, size + x.nbytes
    return closed + [group for group, _ in filling.values()]


def _flat(leaves: list[Tensor]) -> Tensor:
    flats = [x.reshape(-1) for x in leaves]
    return flats[0] if len(flats) == 1 else _core.concat(flats)


@dataclass
class _Transfer:
    """One collective in a program. Each replay calls `start` for some buckets, then `finish`."""

    world: World
    note: Note
    kind: str
    root: int
    # For each bucket that is under way, what gives its result.
    _results: list[Callable[[], Tensor]] = field(default_factory=list)
    _jobs: list[Future[Array]] = field(default_factory=list)

    def start(self, part: int, inputs: list[Tensor]) -> list[Tensor]:
        token, flat = inputs
        self._send(part, flat, in_background=True)
        return [token]

    def finish(self, part: int, inputs: list[Tensor]) -> list[Tensor]:
        token, *last = inputs
        try:
            if last:
                self._send(part, last[0], in_background=False)
            else:
                self.world.link.vote(self.note)
            return [token, *(result() for result in self._results)]
        finally:
            self._results, self._jobs = [], []

    def _send(self, part: int, flat: Tensor, *, in_background: bool) -> None:
        if part == 0:
            # An error between two buckets may have left some behind.
            self._results, self._jobs = [], []
        link, nccl, earlier = self.world.link, self.world.nccl, self._jobs[-1:]

        def meet() -> int:
            # After a disagreement the other ranks send no more buckets, so this one must not.
            for job in earlier:
                job.result()
            return link.meet(self.note, part)

        if nccl is not None and nccl.carries(flat, self.kind):
            queue = partial(nccl.run, self.note.op, self.kind, self.root, flat)
            queued = link.run(lambda: (meet(), queue())[1])
            self._results.append(lambda: queued)
            return

        data, restore = _to_host(flat), partial(_from_host, flat.dtype, flat.device)

        def move() -> Array:
            meet()
            if self.kind == "broadcast":
                return link.broadcast(data, self.root)
            return link.gather(data) if self.kind == "gather" else link.reduce(data, self.kind)

        if in_background:
            self._jobs.append(job := link.start(move))
            self._results.append(lambda: restore(job.result()))
        else:
            self._results.append(partial(restore, link.run(move)))


def _to_host(flat: Tensor) -> Array:
    # NumPy has no bfloat16, which is only ever moved here, and never added.
    if flat.dtype == _core.bfloat16:
        return np.frombuffer(flat.tobytes(), np.uint16)
    return np.ascontiguousarray(flat)


def _from_host(dtype: _core.DType, device: _core.Device, data: Array) -> Tensor:
    if dtype == _core.bfloat16:
        return _core.frombuffer(data.tobytes(), dtype, device=device).reshape(data.shape)
    return _core.asarray(data, device=device, copy=False if device.kind == "cpu" else None)
