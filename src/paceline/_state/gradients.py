"""What `run.backward` does: turns the losses of a step's parts into one weighted mean gradient."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from paceline._protocol.errors import UsageError
from paceline._state.replica import Replica
from paceline._state.tensors import MERGE_DTYPES, bare_name, real

Weight = float | Tensor  # A tensor is on a GPU.

_VOTES = 3  # Numbers that the workers may add up along with their gradients.
_FOREIGN = (
    "under policy exact, all gradients must come from run.backward; replace loss.backward() with "
    "run.backward(loss), and step the optimizer only if epoch.should_step"
)


class Accumulator:
    """The mean gradient of one worker's own step, built up in `.grad`. It never waits for a GPU."""

    def __init__(self, model: nn.Module, accumulate: int) -> None:
        self._model = model
        self._accumulate = accumulate
        self._expected: Weight | None = None  # What the step seemed to weigh at its first batch,
        self._weight: Weight = 0.0  # and what it does so far.

    def begin_step(self) -> None:
        self._expected, self._weight = None, 0.0

    def backward(self, loss: Tensor, weight: Weight, *, last: bool) -> None:
        if self._expected is None:
            self._expected = self._accumulate * _at_least(weight, 1.0)
        self._weight = self._weight + weight
        if isinstance(weight, Tensor) or weight:
            (loss * (weight / self._expected) if self._accumulate > 1 else loss).backward()
        as_expected = not isinstance(self._weight, Tensor) and self._weight == self._expected
        if last and self._accumulate > 1 and not as_expected:
            correction = self._expected / _at_least(self._weight, 1e-12)
            for parameter in self._model.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(correction)


class CohortGradient:
    """The mean gradient of the whole cohort's batch.

    Each part's gradient moves from `.grad` into flat buffers, where no `zero_grad` can reach it.
    Only after the sum does `.grad` hold anything, as views of those buffers.
    """

    def __init__(self, replica: Replica) -> None:
        self.weight = 0.0  # Of this worker's parts of the present step.
        self.updates = 0  # Optimizer steps on the present sum.
        self.updating = False  # One of them has begun and not ended.
        self._replica = replica
        self._layout: list[tuple[int, torch.dtype, torch.Size]] = []
        self._parameters: list[Tensor] = []
        self._all: list[Tensor] = []
        self._others: list[tuple[str, Tensor]] = []
        self._buffers: list[Tensor] = []
        self._collecting: list[Tensor] = []  # Their views, during a backward pass.
        self._summed = False

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Meanwhile, refuse gradients that would make the workers' models differ."""
        # The committed flags, because a script may switch the live ones within its steps.
        names = self._replica.store.requires_grad
        named = [(bare_name(name), p) for name, p in self._replica.model.named_parameters()]
        self._parameters = [p for name, p in named if name in names]
        self._all = [p for _, p in named]
        self._others = [(name, p) for name, p in named if name not in names]
        layout = [(id(p), p.dtype, p.shape) for p in self._parameters]
        if layout != self._layout:
            self._layout, self._buffers = layout, []
        with contextlib.ExitStack() as hooks:
            for optimizer in self._replica.optimizers.all:
                hooks.enter_context(optimizer.register_step_pre_hook(self._before_update))
                hooks.enter_context(optimizer.register_step_post_hook(self._after_update))
            for at, parameter in enumerate(self._parameters):
                if parameter.requires_grad:
                    hook = functools.partial(self._after_gradient, at)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield

    def begin_step(self, samples: int) -> None:
        """`samples` is the size of the cohort's batch."""
        self._samples, self.weight = samples, 0.0
        self._expected = 0.0  # The batch's weight, as the first part suggests it.
        self._used = [False] * len(self._parameters)
        self._summed, self.updates = False, 0
        self.clear()

    def clear(self) -> None:
        for parameter in self._all:
            parameter.grad = None

    def backward(self, loss: Tensor, weight: Weight, samples: int) -> None:
        """Add a part of so many samples. A weight on a GPU is read, since 0 must add nothing."""
        self.refuse_foreign()
        if not (weight := float(weight)):
            return
        self.weight += weight
        if samples == self._samples:  # The whole batch, as in a plain loop.
            loss.backward()
            return
        # Scaled as within the whole batch, so that fp16 overflows when it would on one device.
        self._expected = self._expected or weight * self._samples / samples
        self._collecting = self._views()
        try:
            (loss * (weight / self._expected)).backward()
            for at, parameter in enumerate(self._parameters):  # Those that have no hook.
                self._after_gradient(at, parameter)
        finally:
            self._collecting = []

    def sum(
        self, all_reduce: Callable[[Tensor], bool] | None, votes: Sequence[int]
    ) -> list[int] | None:
        """Put the cohort's mean in `.grad`, and return each vote's total. None if a sum failed."""
        for name, parameter in self._others:
            if parameter.grad is not None:
                raise _flag_changed(name)
        if all_reduce is None and not self._expected:
            self._summed = True
            return list(votes)
        views = self._views()
        for view, used in zip(views, self._used, strict=True):
            if not used:
                view.zero_()
        if self._expected not in (0.0, self._samples):
            torch._foreach_mul_(self._buffers, self._expected / self._samples)
        own = [self.weight, *self._used, *votes]
        tail = self._buffers[-1][-len(own) :]
        tail.copy_(torch.tensor(own, dtype=tail.dtype, device="cpu"))
        if all_reduce and not all(map(all_reduce, self._buffers)):
            self._buffers = []  # The back end may still write to them.
            return None
        weight, *counts = tail.tolist()
        if weight not in (0.0, self._samples):
            torch._foreach_mul_(self._buffers, self._samples / weight)
        for parameter, view, used in zip(self._parameters, views, counts, strict=False):
            parameter.grad = _as_gradient(view, parameter) if used else None
        self._summed = True
        return [round(count) for count in counts[len(views) :]]

    def check_flags(self) -> None:
        """Raise `UsageError` if `requires_grad` differs from what a joiner would be sent."""
        committed = self._replica.store.requires_grad
        for name, parameter in self._replica.model.named_parameters():
            if parameter.requires_grad != (bare_name(name) in committed):
                raise _flag_changed(name)

    def _views(self) -> list[Tensor]:
        """Each parameter's stretch of the buffers. The last buffer ends with flags and votes."""
        if not self._buffers:
            values = [real(parameter.detach()) for parameter in self._parameters]
            dtypes = {MERGE_DTYPES[each.dtype] for each in values} or {torch.float32}
            views: dict[int, Tensor] = {}
            for dtype in (ordered := sorted(dtypes, key=lambda dtype: dtype.itemsize)):
                own = {at: v for at, v in enumerate(values) if MERGE_DTYPES[v.dtype] == dtype}
                sizes = [each.numel() for each in own.values()]
                sizes.append((1 + len(values) + _VOTES) * (dtype == ordered[-1]))
                flat = torch.zeros(sum(sizes), dtype=dtype, device=self._replica.store.device)
                self._buffers.append(flat)
                pairs = zip(own.items(), flat.split(sizes), strict=False)
                views |= {at: part.view(each.shape) for (at, each), part in pairs}
            self._cached_views = [views[at] for at in range(len(values))]
        return self._cached_views

    def refuse_foreign(self) -> None:
        """Before the sum, raise `UsageError` if any parameter has a gradient."""
        if any(parameter.grad is not None for parameter in self._parameters):
            raise UsageError(_FOREIGN)

    def _after_gradient(self, at: int, parameter: Tensor) -> None:
        """Move a gradient as soon as it exists, so that the next one can have its memory."""
        if self._summed:
            raise UsageError(_FOREIGN)
        if self._collecting and (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                raise UsageError("policy exact cannot sum sparse gradients; drop sparse=True")
            view = self._collecting[at]
            (view.add_ if self._used[at] else view.copy_)(real(gradient))
            self._used[at], parameter.grad = True, None

    def _before_update(self, *_: object) -> None:
        self.updating = self._summed
        if not self._summed:
            self.refuse_foreign()

    def _after_update(self, *_: object) -> None:
        self.updates, self.updating = self.updates + self._summed, False


def _flag_changed(name: str) -> UsageError:
    return UsageError(
        f"requires_grad of {name} changed inside the batch loop, which policy exact cannot follow; "
        "freeze and unfreeze between epochs, which epoch_steps= can make short"
    )


def _as_gradient(summed: Tensor, parameter: Tensor) -> Tensor:
    if summed.dtype == parameter.dtype and parameter.is_contiguous():
        return summed.detach()  # A script may rebind its `.data`.
    gradient = torch.empty_like(parameter)
    real(gradient).copy_(summed)
    return gradient


def _at_least(value: Weight, least: float) -> Weight:
    return value.clamp(min=least) if isinstance(value, Tensor) else max(value, least)
