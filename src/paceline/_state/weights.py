"""A module beside its committed copy."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline._protocol.errors import UsageError
from paceline._protocol.job import list_differences
from paceline._protocol.messages import OuterStep
from paceline._state.buckets import VELOCITY, Bucket, Passive
from paceline._state.custom import Outer
from paceline._state.slots import (
    MERGE_DTYPES,
    Slot,
    bare_name,
    cache_slot,
    describe,
    is_finite,
    real,
    slots_of,
)
from paceline._trees import checksum


class Weights:
    """The committed copy changes only in `apply`, `take_window`, `take_edits` and `load`. Until
    then the module's own values are untouched too, so a failed exchange can be done again."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        optimized: Callable[[], Collection[int]],
        *,
        momentum: bool,
        outer: Outer | None = None,
    ) -> None:
        """`optimized` gives the ids of the parameters that the optimizers have now."""
        self.generation = 0  # Goes up whenever the committed model is edited or replaced.
        self._model = model
        self._optimized = optimized
        self.device = device
        self._momentum = momentum
        self._outer = outer
        self._riders: list[tuple[Passive, Tensor]] = []
        self._changed: tuple[int, ...] = ()
        self.take_edits()

    @property
    def signature(self) -> tuple[str, ...]:
        return _signature(self._slots)

    @property
    def fp32_size(self) -> int:
        """How many values at the head of the first buffer of `contribution` are parameters."""
        return self._lanes[torch.float32].size

    # Between epochs

    def edited(self) -> bool:
        slots = slots_of(self._model)
        return (
            not self._has_layout(slots)
            or _requiring_grad(slots) != self._requires_grad
            or any(lane.differs() for lane in self._lanes.values())
            or any(passive.differs() for passive in self._passives)
        )

    def take_edits(self) -> None:
        """Commit the module as it is now, whatever has become of its structure."""
        slots, optimized = slots_of(self._model), self._optimized()
        # Momentum is for what an optimizer moves, and needs finite changes. An EMA copy, or a
        # parameter that holds infinity, is only averaged.
        trained = {
            slot.name
            for slot in slots
            if slot.tensor.requires_grad
            and id(slot.tensor) in optimized
            and slot.values.dtype in MERGE_DTYPES
            and is_finite(slot.values)
        }
        self._lay_out(slots, trained, {slot.name: slot.values for slot in slots})

    def restore(self) -> None:
        slots = slots_of(self._model)
        if not self._has_layout(slots):
            _refuse_other_structure(_signature(slots), self.signature, "the run")
            self._rebind(slots)
        for lane in self._lanes.values():
            lane.restore()
        for passive in self._passives:
            passive.restore()
        _set_requires_grad(self._slots, self._requires_grad)

    # A round

    def inspect(self) -> tuple[tuple[int, ...], str | None]:
        """Which passive tensors have changed, and the name of a tensor that is not finite."""
        self._changed = tuple(at for at, passive in enumerate(self._passives) if passive.differs())
        broken = [lane.non_finite() for lane in self._lanes.values()]
        changed = (self._passives[at] for at in self._changed)
        broken += [passive.slot for passive in changed if passive.turned_non_finite()]
        return self._changed, next((slot.name for slot in broken if slot), None)

    def in_motion(self) -> tuple[list[Slot], list[Slot]]:
        """The module's tensors that train, and the others that `inspect` found changed."""
        trained = [slot for lane in self._lanes.values() for slot in lane.slots]
        return trained, [self._passives[at].slot for at in self._changed]

    def take_window(self) -> None:
        """Commit what `inspect` found. With one worker there is nothing to round or to merge."""
        for lane in self._lanes.values():
            lane.take()
        for at in self._changed:
            self._passives[at].take()

    def contribution(self, weight: float, changed: Mapping[int, int], rank: int) -> list[Tensor]:
        """The buffers to sum with the other workers'. `changed` is as `Reduce` has it."""
        buffers, self._riders = [], []
        for dtype, lane in self._lanes.items():
            riding = [at for at in sorted(changed) if self._passives[at].merge_dtype == dtype]
            sizes = [self._passives[at].size for at in riding]
            buffer = lane.contribution(weight, sum(sizes))
            seats = dict(zip(riding, buffer[lane.size :].split(sizes), strict=True))
            self._riders += [(self._passives[at], seat) for at, seat in seats.items()]
            buffers.append(buffer)
            for at, seat in seats.items() if weight else ():
                passive = self._passives[at]
                if passive.averaged:
                    passive.write_change(seat)
                    seat.mul_(weight)
                elif changed[at] == rank:
                    passive.write_bytes(seat)
                else:
                    seat.zero_()
        return buffers

    def drop_scratch(self) -> None:
        """Let go of buffers that a failed exchange may still write to."""
        self._riders = []
        for lane in self._lanes.values():
            lane.drop_scratch()

    def apply(self, step: OuterStep) -> float | None:
        """Commit the summed contributions. Returns this worker's drift."""
        for passive, summed in self._riders:
            passive.apply(summed)
        squares = [lane.apply(step, self._outer) for lane in self._lanes.values()]
        distance, length = map(sum, zip(*squares, strict=True))
        return math.sqrt(distance / length) if length else None

    # Copies

    def digest(self) -> int:
        crc = sum(passive.checksum for passive in self._passives) % 2**32
        for lane in self._lanes.values():
            crc = checksum(lane.committed, crc)
        return crc

    def passive_digests(self) -> dict[str, tuple[str, int]]:
        """For each frozen tensor and buffer, what tells whether another worker has the same."""
        passives = (each for each in self._passives if not each.slot.cache)
        return {each.slot.name: (str(each.slot), each.checksum) for each in passives}

    def passive_values(self) -> dict[str, Tensor]:
        return {each.slot.name: _as_in(each.slot, each.committed) for each in self._passives}

    def module_digest(self) -> int:
        crc = 0
        for slot in slots_of(self._model):
            crc = crc if slot.cache else checksum(slot.values, crc)
        return crc

    def export(self) -> dict[str, Any]:
        """The committed model and the outer optimizer. The tensors are views, not copies."""
        values = {passive.slot.name: passive.committed for passive in self._passives}
        masters: dict[str, Tensor] = {}
        state: dict[str, dict[str, Tensor]] = {}
        for lane in self._lanes.values():
            names = [slot.name for slot in lane.slots]
            for slot, view in zip(lane.slots, lane.views, strict=True):
                values[slot.name] = view.to(slot.dtype.to_real())
                if values[slot.name].dtype != view.dtype:
                    masters[slot.name] = view
            for key, flat in lane.state.items():
                state.setdefault(key, {}).update(zip(names, lane.split(flat), strict=True))
        return {
            "values": {slot.name: _as_in(slot, values[slot.name]) for slot in self._slots},
            "caches": [slot.name for slot in self._slots if slot.cache],
            "requires_grad": sorted(self._requires_grad),
            "trained": [slot.name for lane in self._lanes.values() for slot in lane.slots],
            "masters": masters,
            "velocity": state.pop(VELOCITY, {}),
            "outer_state": state,
        }

    def check_fits(self, exported: Mapping[str, Any], source: str) -> None:
        theirs = tuple(
            f"{name}: {describe(tensor.dtype, tensor.shape)}"
            for name, tensor in exported["values"].items()
            if name not in exported["caches"]
        )
        _refuse_other_structure(_signature(slots_of(self._model)), theirs, source)

    def load(self, exported: Mapping[str, Any]) -> None:
        """Take on what has passed `check_fits`."""
        own = {slot.name: slot for slot in slots_of(self._model) if not slot.cache}
        values = exported["values"]
        slots = [own.get(name) or cache_slot(self._model, name, values[name]) for name in values]
        _set_requires_grad(slots, set(exported["requires_grad"]))
        self._lay_out(
            slots, set(exported["trained"]), {name: real(values[name]) for name in values}
        )
        state = {VELOCITY: exported["velocity"]} if self._momentum else {}
        state |= exported.get("outer_state", {}) if self._outer else {}
        for lane in self._lanes.values():
            _fill(lane, lane.committed, values | exported["masters"])
            for key, tensors in state.items():
                if any(slot.name in tensors for slot in lane.slots):
                    lane.state[key] = torch.zeros_like(lane.committed)
                    _fill(lane, lane.state[key], tensors)
        self.restore()

    def state_dict_keys(self) -> dict[str, str | Tensor]:
        """For each key of the bare module's `state_dict`, its slot's name, or else its tensor."""
        slots = slots_of(self._model)
        if not self._has_layout(slots):
            return {slot.name: slot.name for slot in self._slots if not slot.cache}
        names = {id(slot.tensor): slot.name for slot in slots if not slot.cache}
        return {
            bare_name(key): names.get(id(value), value)
            for key, value in self._model.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor)
        }

    def _lay_out(
        self, slots: list[Slot], trained: Collection[str], values: Mapping[str, Tensor]
    ) -> None:
        self.generation += 1
        self._slots = slots
        self._requires_grad = _requiring_grad(slots)
        self._lanes: dict[torch.dtype, Bucket] = {}
        self._passives: list[Passive] = []  # The old copies go before the new ones come.
        self._passives = [
            Passive(slot, values[slot.name], self.device)
            for slot in slots
            if slot.name not in trained
        ]
        for dtype in (torch.float32, torch.float64):
            own = [s for s in slots if s.name in trained and MERGE_DTYPES[s.values.dtype] == dtype]
            self._lanes[dtype] = Bucket(own, dtype, self.device, momentum=self._momentum)

    def _has_layout(self, slots: list[Slot]) -> bool:
        def places(slots: list[Slot]) -> list[tuple[str, int]]:
            return [(str(slot), id(slot.owner)) for slot in slots if not slot.cache]

        return places(slots) == places(self._slots)

    def _rebind(self, slots: list[Slot]) -> None:
        """Point at modules that have replaced others of the same shape."""
        by_name = {slot.name: slot for slot in slots if not slot.cache}
        self._slots = [by_name.get(slot.name, slot) for slot in self._slots]
        for lane in self._lanes.values():
            lane.slots = [by_name[slot.name] for slot in lane.slots]
        for passive in self._passives:
            passive.slot = by_name.get(passive.slot.name, passive.slot)


def _signature(slots: list[Slot]) -> tuple[str, ...]:
    return tuple(str(slot) for slot in slots if not slot.cache)


def _refuse_other_structure(ours: tuple[str, ...], theirs: tuple[str, ...], source: str) -> None:
    for difference in list_differences("another model", ours, theirs):
        raise UsageError(
            f"{difference.explain('this worker', source)}. A change of structure, such as "
            "torch.nn.utils.prune makes, must be made by every worker, and made again before "
            "Run by a script that resumes or joins"
        )


def _requiring_grad(slots: list[Slot]) -> set[str]:
    return {slot.name for slot in _with_flags(slots) if slot.tensor.requires_grad}


def _set_requires_grad(slots: list[Slot], names: Collection[str]) -> None:
    for slot in _with_flags(slots):
        slot.tensor.requires_grad_(slot.name in names)


def _with_flags(slots: list[Slot]) -> list[Slot]:
    return [slot for slot in slots if not slot.cache and slot.tensor.is_leaf]


def _as_in(slot: Slot, values: Tensor) -> Tensor:
    return torch.view_as_complex(values.clone()) if slot.dtype.is_complex else values


def _fill(lane: Bucket, flat: Tensor, values: Mapping[str, Tensor]) -> None:
    for slot, view in zip(lane.slots, lane.split(flat), strict=True):
        if slot.name in values:
            view.copy_(real(values[slot.name]))
