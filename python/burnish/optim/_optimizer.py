"""What all optimizers share: state held in tensor handles, and an all-or-nothing update."""

import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from burnish import _core
from burnish._base import _arguments, _hints
from burnish._base._devices import float64_device
from burnish._core import Device, DType, Tensor
from burnish._errors import ShapeError
from burnish._transforms.parameters import trainable_parameters
from burnish._trees import _names
from burnish.nn._module import Module
from burnish.nn._parameter import unrecorded
from burnish.optim import _checkpoint, _schedules, _selection
from burnish.optim._programs import UpdatePrograms
from burnish.optim._schedules import Curve, Schedule

__all__ = ["Optimizer"]


class Optimizer(ABC):
    """The base of `SGD`, `Adam`, `AdamW` and `RMSprop`.

    `params` is a module, or a dict or iterable of modules and float tensors. `lr` is a number or
    a schedule. Each of `groups` is a dict with `"params"` (a module, names, tensors, or a
    function of `(name, parameter)`) and an `"lr_scale"` or `"weight_decay"` for them.

    >>> model = nn.Linear(3, 2)
    >>> no_decay = {"params": lambda name, p: p.ndim == 1, "weight_decay": 0}
    >>> isinstance(optim.AdamW(model, groups=[no_decay]), optim.Optimizer)
    True
    """

    # A module that holds an optimizer does not hold its parameters by that.
    _is_tree_leaf = True
    # The modules that it was given, which may gain parameters later. A pickle leaves them out.
    _modules: Mapping[str, Module] = MappingProxyType({})
    # None until the first update outside `jit`, and once a slot has been replaced.
    _update_programs: UpdatePrograms | None = None

    def __init__(
        self,
        params: object,
        lr: float | Schedule,
        weight_decay: float,
        groups: Iterable[Mapping[str, Any]],
        slot_names: tuple[str, ...],
    ) -> None:
        op = type(self).__name__
        named = _selection.find_parameters(op, params)
        self._params = _names.distinct(named)
        self._modules = _selection.modules_in(params)
        self._weight_decay = _arguments.real(op, "weight_decay", weight_decay)
        self._groups = _selection.resolve_groups(op, groups, named)
        self._slot_names = slot_names

        # All that changes from step to step lives in handles, which is what `jit` follows.
        device = self._home()
        self._step = _core.zeros((), _core.int64, device=device)
        # Each parameter counts its own updates, so one unfrozen late starts as in PyTorch.
        self._counts = _core.zeros(len(self._params), _core.int64, device=device)
        self._rate = _core.asarray(_schedules.pack(0.0), _core.float64, device=device)
        self._scale = _core.ones((), _core.float64, device=device)
        self._custom_schedule: Schedule | None = None
        self._slots: dict[str, tuple[Tensor, ...]] = {}
        self._update_programs = None
        self.lr = lr
        self._prepare([name for name, p in self._params.items() if _selection.is_trainable(p)])

    @property
    def lr(self) -> float | Schedule:
        """The learning rate: a number, or a function of the number of updates made so far.

        Setting it to a number or one of `optim`'s schedules does not retrace a compiled step. Any
        other function is traced with the step, is called with an int64 tensor, and retraces when
        replaced. Setting it also undoes what reduce-on-plateau has done.

        >>> opt = optim.SGD(nn.Linear(2, 1), lr=0.1)
        >>> opt.lr *= 0.5
        >>> opt.lr
        0.05
        """
        if self._custom_schedule is not None:
            return self._custom_schedule
        return _schedules.scaled(_schedules.unpack(self._rate.tolist()), self._lr_scale)

    @lr.setter
    def lr(self, lr: float | Schedule) -> None:
        if not callable(lr):
            lr = _arguments.real(type(self).__name__, "lr", lr)
        if isinstance(lr, float | Curve):
            self._rate.assign(self._floats(_schedules.pack(lr)))
            self._custom_schedule = None
        else:
            self._custom_schedule = lr
        self._lr_scale = 1.0

    @property
    def _lr_scale(self) -> float:
        """A factor on top of the rate or the schedule. Setting it does not retrace."""
        return float(self._scale)

    @_lr_scale.setter
    def _lr_scale(self, factor: float) -> None:
        self._scale.assign(_arguments.real(type(self).__name__, "lr_scale", factor))

    def _scheduled_lr(self) -> float:
        """Return the rate of the next update, before `_lr_scale`."""
        return float(self._current_rate())

    def _next_lr(self) -> float:
        """Return the rate of the next update, before any group's own scale."""
        return self._scheduled_lr() * self._lr_scale

    def update(self, grads: object) -> None:
        """Take one step, assigning to every trainable parameter or, on error, to none.

        A `bn.Grads` is matched by parameter and may cover more than this optimizer trains. Other
        gradients are matched by exact name. A parameter that the loss did not reach stays still,
        with its slots, and a trainable one with no entry at all raises.

        >>> w = bn.asarray([1.0, 2.0])
        >>> optim.SGD({"w": w}, lr=0.5).update({"w": bn.ones(2)})
        >>> w.tolist()
        [0.5, 1.5]
        """
        self._update(grads, None)

    def _update(self, grads: object, only_if: Tensor | None) -> None:
        """Do `update`, but keep every old value if the bool scalar `only_if` is false."""
        matched, flags, others = _selection.match_gradients(grads, self._params)
        if others:
            self._check_modules("update")
        # A subclass may read settings of its own, which no guard of a program would see.
        if _core.in_transform() or not _is_built_in(type(self)):
            self._prepare(list(matched))
            self._write(matched, flags, only_if, self._current_rate())
        else:
            self._write_in_place(matched, flags, only_if)

    def _write_in_place(
        self, matched: dict[str, Tensor], flags: dict[str, Tensor], only_if: Tensor | None
    ) -> None:
        """Do `_write` as one program, which passes over each parameter once."""
        rate = None
        if self._custom_schedule is not None:
            # A user's schedule runs as plain code, on a count that has to be on its device.
            self._prepare([])
            rate = self._current_rate()
        key = (*matched,), (*flags,), only_if is None, rate is None
        inputs = [
            *matched.values(),
            *flags.values(),
            *[x for x in (only_if, rate) if x is not None],
        ]
        if (programs := self._update_programs) and programs.replay(key, inputs):
            return

        def write() -> None:
            self._write(matched, flags, only_if, self._current_rate() if rate is None else rate)

        self._prepare(list(matched))
        programs = self._update_programs = self._update_programs or UpdatePrograms()
        programs.add(key, inputs, self._params.values(), write)
        if not programs.replay(key, inputs):
            write()

    def _write(
        self,
        matched: dict[str, Tensor],
        flags: dict[str, Tensor],
        only_if: Tensor | None,
        rate: Tensor,
    ) -> None:
        """Assign the next values of the matched parameters, their slots and the counts."""
        settings = [self._groups.get(name, {}) for name in self._params]
        decays = [each.get("weight_decay", self._weight_decay) for each in settings]
        scales = self._floats([each.get("lr_scale", 1) for each in settings])
        rates = rate * self._scale * scales
        moved = [int(name in matched) for name in self._params]
        counts = self._counts + _core.asarray(moved, device=self._counts.device)
        if flags:
            always = _core.ones((), _core.bool, device=counts.device)
            reached = [flags.get(name, always).to(counts.device) for name in self._params]
            counts = _core.where(_core.stack(reached), counts, self._counts)

        # The scalars of all parameters are worked out together, as short vectors, which leaves
        # only the arithmetic on elements for each parameter's own kernel.
        columns = self._scalars(rates, counts.astype(rates.dtype), self._floats(decays))
        places = {_place(self._params[name]) for name in matched}
        cast = {
            (dtype, device): [_core.asarray(column, dtype, device=device) for column in columns]
            for dtype, device in places
        }

        handles, values = [self._step, self._counts], [self._step + 1, counts]
        for index, (name, param) in enumerate(self._params.items()):
            if name not in matched:
                continue
            dtype, slots = _working_dtype(param), self._slots[name]
            has_master = _has_master(param)
            new_param, new_slots = self._apply(
                _exact(param, slots[-1])
                if has_master
                else _core.stop_gradient(param).astype(dtype),
                _core.stop_gradient(matched[name]).astype(dtype),
                slots[: len(self._slot_names)],
                [column[index] for column in cast[dtype, param.device]],
                decays[index],
            )
            own = [param, *slots]
            new = [new_param.astype(param.dtype), *new_slots, *[new_param] * has_master]
            handles += own
            new = _chosen(flags[name], new, own) if name in flags else new
            values += [unrecorded(param, new[0]), *new[1:]]
        if only_if is not None:
            values = _chosen(only_if, values, handles)
        _core.assign_all(handles, values)

    def state_dict(self) -> dict[str, Any]:
        """Return a snapshot of the step count, the rate and each parameter's slots, for `bn.save`.

        Unlike in PyTorch, `"state"` is keyed by name, and the other settings are not included.

        >>> state = optim.Adam(nn.Linear(2, 1), lr=0.01).state_dict()
        >>> state["step"], state["lr"], list(state["state"]["bias"])
        (0, 0.01, ['step', 'exp_avg', 'exp_avg_sq'])
        """
        self._prepare(list(self._slots))
        is_own = self._custom_schedule is None
        held = {name: (self._params[name], *own) for name, own in self._slots.items()}
        handles = [self._step, self._rate, self._counts, *itertools.chain(*held.values())]
        step, rate, counts, *rest = _core.copy_all(handles)
        copies = iter(rest)
        slots = {}
        for name, handles_of_one in held.items():
            param, *own = itertools.islice(copies, len(handles_of_one))
            slots[name] = (*own[:-1], _exact(param, own[-1])) if _has_master(param) else tuple(own)
        return _checkpoint.encode(
            _checkpoint.Checkpoint(
                step=step.item(),
                lr=_schedules.unpack(rate.tolist()) if is_own else None,
                lr_scale=self._lr_scale,
                counts=dict(zip(self._params, counts.tolist(), strict=True)),
                slots=slots,
            ),
            self._slot_names,
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned: all of it or, on error, none.

        The rate is restored too, unless it was a function of your own, which cannot be saved.

        >>> model = nn.Linear(2, 1)
        >>> opt = optim.Adam(model)
        >>> opt.load_state_dict(optim.Adam(model, lr=0.25).state_dict())
        >>> opt.lr
        0.25
        """
        blanks = {name: partial(_new_slot, p) for name, p in self._params.items()}
        saved = _checkpoint.decode(state_dict, blanks, self._slot_names)
        self._prepare([name for name in self._params if name in self._slots or name in saved.slots])

        handles = [self._step, self._counts]
        values = [
            _core.asarray(numbers, _core.int64, device=self._step.device)
            for numbers in (saved.step, list(saved.counts.values()))
        ]
        for name, slots in self._slots.items():
            handles += slots
            values += self._fitted_slots(self._params[name], saved.slots.get(name))
        _core.assign_all(handles, values)
        if saved.lr is not None:
            self.lr = saved.lr
        self._lr_scale = saved.lr_scale

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "lr" and isinstance(value, Tensor):
            raise TypeError(
                f"{type(self).__name__}: lr must be a number or a schedule, got a Tensor; "
                "set a number outside the compiled step, which does not retrace it"
            )
        # Binding a setting would make an attribute that no rule reads.
        if name != "lr" and not name.startswith("_") and name in _settings_of(type(self)):
            raise AttributeError(
                f"{type(self).__name__}: {name} cannot be set, as only lr can; make a new "
                "optimizer, and load this one's state_dict() into it"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_modules"}
        return state | {"_update_programs": None}

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in _hints.OPTIMIZER:
                raise _hints.absent(f"{type(self).__name__!r} object", name, _hints.OPTIMIZER)
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self._params)} tensors, lr={self.lr!r})"

    @abstractmethod
    def _scalars(self, lr: Tensor, count: Tensor, weight_decay: Tensor) -> Sequence[Tensor]:
        """Return the scalars that `_apply` needs. All are vectors with one entry per parameter.

        `count` includes the update being made.
        """

    @abstractmethod
    def _apply(
        self,
        param: Tensor,
        grad: Tensor,
        slots: Sequence[Tensor],
        scalars: Sequence[Tensor],
        weight_decay: float,
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the new values of one parameter and its slots, writing nothing."""

    def _check_modules(self, op: str) -> None:
        """Refuse to go on if a module that this was given has gained trainable parameters."""
        own = set(map(id, self._params.values()))
        newcomers = [
            _names.join(prefix, name)
            for prefix, module in self._modules.items()
            for name, parameter in trainable_parameters(module).items()
            if id(parameter) not in own
        ]
        _selection.refuse_new_parameters(op, newcomers)

    def _floats(self, numbers: Sequence[float]) -> Tensor:
        return _core.asarray(numbers, self._rate.dtype, device=self._rate.device)

    def _current_rate(self) -> Tensor:
        if self._custom_schedule is None:
            return _schedules.evaluate(self._rate, self._step)
        # A copy, because a schedule that does `step += 1` must not move the count.
        result = self._custom_schedule(self._step.copy())
        rate = _core.asarray(result, self._rate.dtype, device=self._rate.device)
        if rate.ndim:
            raise ShapeError(
                "update",
                f"the schedule must return one number, got shape {rate.shape}",
                {"shape": rate.shape},
            )
        return _core.stop_gradient(rate)

    def _home(self) -> Device:
        """Where the counts and rates live."""
        return float64_device(next(iter(self._params.values())).device)

    def _move_home(self, device: Device) -> None:
        for handle in (self._rate, self._scale, self._counts, self._step):
            _core.rebind(handle, handle.to(device))

    def _prepare(self, names: list[str]) -> None:
        """Give these parameters slots that suit them, after an `unfreeze` or a `Module.to`."""
        # A trace that has read a handle cannot see it move, so this asks outside any.
        if _core.untraced(lambda: self._step.device) != (home := self._home()):
            _core.untraced(partial(self._move_home, home))
        for name in names:
            param, slots = self._params[name], self._slots.get(name)
            wanted = [_place(param)] * (len(self._slot_names) + _has_master(param))
            if slots is None or [(slot.dtype, slot.device) for slot in slots] != wanted:
                # Slots made inside a trace would be reset by every call.
                self._slots[name] = _core.untraced(partial(self._fitted_slots, param, slots))
                self._update_programs = None

    def _fitted_slots(self, param: Tensor, old: tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
        """Return the rule's slots for `param`, and after them its master copy if it needs one."""
        (dtype, device), count = _place(param), len(self._slot_names)
        slots = [_new_slot(param) for _ in range(count)] if old is None else list(old)
        if not _has_master(param):
            del slots[count:]
        elif len(slots) == count:
            slots.append(_new_slot(param))
        return tuple(_core.asarray(slot, dtype, device=device) for slot in slots)


def _chosen(condition: Tensor, values: list[Tensor], handles: list[Tensor]) -> list[Tensor]:
    """Return `values` if the bool scalar `condition` holds, and otherwise those of `handles`."""
    flags = {device: condition.to(device) for device in {each.device for each in handles}}
    return [
        _core.where(flags[old.device], new, old) for old, new in zip(handles, values, strict=True)
    ]


def _settings_of(kind: type) -> set[str]:
    """Return the arguments of a built-in rule. A subclass may keep its own as attributes."""
    return set(inspect.signature(kind).parameters) if _is_built_in(kind) else set()


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("burnish.")


def _working_dtype(param: Tensor) -> DType:
    """Half precision cannot hold a squared gradient, so slots and arithmetic use float32."""
    return _core.float64 if param.dtype == _core.float64 else _core.float32


def _has_master(param: Tensor) -> bool:
    """A 16-bit float would round a small update away, so updates add up in a float32 copy."""
    return param.dtype.itemsize == 2


def _exact(param: Tensor, master: Tensor) -> Tensor:
    """Return the master copy where it rounds to the parameter. Elsewhere that was assigned to."""
    param = _core.stop_gradient(param)
    return _core.where(master.astype(param.dtype) == param, master, param.astype(master.dtype))


def _place(param: Tensor) -> tuple[DType, Device]:
    return _working_dtype(param), param.device


def _new_slot(param: Tensor) -> Tensor:
    return _core.zeros(param.shape, _working_dtype(param), device=param.device)
