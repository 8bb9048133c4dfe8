"""The checkpoint of several ranks: that of one process, and what each rank has of its own."""

from typing import Any

from burnish import _core, tree
from burnish._errors import FormatError
from burnish.train._checkpoint import VERSION, Checkpoint
from burnish.train._ranks.replica import Replica, branched
from burnish.train._scores import added

_OWN = ("streams", "buffers", "scores")


class SharedCheckpoint(Checkpoint):
    """Rank 0 alone reads and writes the file, so the other hosts need not see it.

    Saving changes nothing in the run, since it may happen at a step that the clock chooses.
    """

    def _state(self, position: dict[str, Any] | None) -> dict[str, Any]:
        run, scores, replica = self._run, self._step.scores, Replica(self._run, self._loss)
        means = {id(buffer): mean for buffer, mean in replica.mean_buffers(scores.weight())}
        saved = run.model._saved("fit")
        buffers = {name: buffer for name, buffer in saved.items() if id(buffer) in means}
        own = dict(zip(_OWN, (replica.streams(), buffers, scores.state_dict()), strict=True))
        ranks = run._team.collect("is saving its own state", tree.map(lambda x: x.to("cpu"), own))
        if run._team.rank:
            return {}
        state = super()._state(position)
        totals = {
            name: {key: _core.asarray(x, _core.float64, device="cpu") for key, x in sums.items()}
            for name, sums in added(each["scores"] for each in ranks).items()
        }
        return state | {
            "version": VERSION,
            "model": {name: means.get(id(x), x) for name, x in saved.items()},
            "sums": state["sums"] | {"scores": totals},
            "ranks": ranks,
        }

    def _own(self, state: dict[str, Any]) -> dict[str, Any]:
        team, sums = self._run._team, state["sums"]
        generators = {k: x for k, x in state["others"].items() if k.startswith("generator.")}
        if len(state.get("ranks", ())) == team.size:
            streams, buffers, scores = self._parts(state["ranks"][team.rank])
        else:
            first = {"random": state["random"], **generators}
            streams, buffers = {name: branched(x, team.rank) for name, x in first.items()}, {}
            # What has been summed so far has to be counted once.
            scores = {} if team.rank else sums["scores"]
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
            reason = f"{self.path} is not a checkpoint of fit, since it has no valid 'ranks'"
            details = {"path": str(self.path)}
            raise FormatError("fit", f"{reason}; move it, or choose another folder", details)
        return [own[key] for key in _OWN]
