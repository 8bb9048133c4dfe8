"""The checkpoint of several ranks: that of one process, and what each rank has of its own."""

from typing import Any

from burnish import _core, tree
from burnish.train._checkpoint import Checkpoint
from burnish.train._ranks.replica import Replica, branched
from burnish.train._scores import added

_OWN = ("streams", "buffers", "scores")
_OWN_SINCE_VERSION_3 = ("host_random", "changed")


class SharedCheckpoint(Checkpoint):
    """Saving changes nothing in the run, since it may happen at a step that the clock chooses."""

    def _state(self, position: dict[str, Any] | None) -> dict[str, Any]:
        run, scores, replica = self._run, self._step.scores, Replica(self._run, self._loss)
        means = {id(buffer): mean for buffer, mean in replica.mean_buffers(scores.weight())}
        saved = run.model._saved("fit")
        buffers = {name: buffer for name, buffer in saved.items() if id(buffer) in means}
        own: dict[str, Any] = dict(
            zip(_OWN, (replica.streams(), buffers, scores.state_dict()), strict=True)
        )
        own |= {"host_random": self._host_random(), "changed": self._changed()}
        own = tree.map(lambda x: x.to("cpu") if isinstance(x, _core.Tensor) else x, own)
        ranks = run._team.collect("is saving its own state", own)
        if run._team.rank:
            return {}
        state = super()._state(position)
        totals = {
            name: {key: _core.asarray(x, _core.float64, device="cpu") for key, x in sums.items()}
            for name, sums in added(each["scores"] for each in ranks).items()
        }
        averaged = {name: means[id(buffer)] for name, buffer in buffers.items()}
        return state | {
            "model": run.model.state_dict() | averaged,
            "sums": state["sums"] | {"scores": totals},
            "ranks": ranks,
        }

    def _own(self, state: dict[str, Any]) -> dict[str, Any]:
        team, sums = self._run._team, state["sums"]
        generators = {k: x for k, x in state["others"].items() if k.startswith("generator.")}
        if len(state["ranks"]) == team.size:
            streams, buffers, scores = self._parts(state["ranks"][team.rank])
            state = state | {k: state["ranks"][team.rank].get(k, {}) for k in _OWN_SINCE_VERSION_3}
        else:
            first = {"random": state["random"], **generators}
            streams, buffers = {name: branched(x, team.rank) for name, x in first.items()}, {}
            # What has been summed so far has to be counted once.
            scores = {} if team.rank else sums["scores"]
            state = state | {"host_random": {}} if team.rank else state
        if team.rank:
            sums = sums | {"gradients": {}, "weight": _core.zeros_like(sums["weight"])}
        return state | {
            "model": state["model"] | buffers,
            "random": streams["random"],
            "others": state["others"] | {name: streams[name] for name in generators},
            "sums": sums | {"scores": scores},
        }

    def _parts(self, own: Any) -> list[dict[str, Any]]:
        if not isinstance(own, dict) or not all(isinstance(own.get(key), dict) for key in _OWN):
            raise self._store.invalid("ranks")
        return [own[key] for key in _OWN]
