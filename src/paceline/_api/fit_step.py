"""`fit`'s training step: precision, accumulation and clipping."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._protocol.errors import UsageError
from paceline._worker.context import Batch
from paceline._worker.meter import weight_of

Precision = Literal["fp32", "bf16", "fp16"]
Step = Callable[[Any, Any], Any]

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Stepper:
    """Runs `fit`'s steps. Its `state_dict` takes the loss scale of fp16 into checkpoints."""

    def __init__(self, precision: Precision, clip: float | None) -> None:
        self._dtype = DTYPES[precision]
        self._clip = clip
        self._scaler = torch.amp.GradScaler("cpu", enabled=False)
        self._unit: float | Tensor = 0.0  # What the present group was expected to weigh,
        self._weight: float | Tensor = 0.0  # and what it does so far.
        self._in_group = False

    def bind(
        self, model: nn.Module, optimizers: Sequence[Optimizer], device: torch.device, group: int
    ) -> None:
        """Finish setting up. Only a `Run` knows the device, and it needs this object first."""
        self._model, self._optimizers, self._device, self._group = model, optimizers, device, group
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scaler.load_state_dict(state)

    def call(self, function: Step, batch: Any) -> Mapping[str, Any]:
        """The metrics that `function` gives for this batch. A bare value is the loss."""
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype is not None):
            result = function(self._model, batch)
        # A Hugging Face model's output is a mapping too, with logits beside the loss.
        if isinstance(result, Mapping) and not hasattr(result, "loss"):
            return result
        return {"loss": getattr(result, "loss", result)}

    def train(self, step: Step, batch: Batch) -> Mapping[str, Any]:
        """Do a batch's forward and backward pass, and the update if it ends its group."""
        values = self.call(step, batch.data)
        loss, weight = values.get("loss"), batch.samples
        if type(loss) is tuple and len(loss) == 2:
            loss, weight = loss[0], weight_of("loss", loss[1])  # type: ignore[assignment]
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise UsageError(
                f"step gave {_describe(loss)} as the loss, but must give one number with a "
                'gradient: alone, or in a mapping such as {"loss": loss, "accuracy": accuracy}'
            )
        if self._group > 1:
            loss = loss * self._share_of(weight)
        if isinstance(weight, Tensor) or weight:
            self._scaler.scale(loss).backward()
        if batch.should_step:
            self._update()
        return values

    def _share_of(self, weight: float | Tensor) -> float | Tensor:
        if not self._in_group:
            self._unit, self._weight = self._group * _at_least(weight, 1.0), 0.0
        self._in_group, self._weight = True, self._weight + weight
        return weight / self._unit

    def _update(self) -> None:
        optimizers = [each for each in self._optimizers if _with_gradients(each)]
        parameters = list({p: None for each in optimizers for p in _with_gradients(each)})
        if self._in_group and (isinstance(self._weight, Tensor) or self._weight != self._unit):
            # Only now is it known what the group weighs: it may be short, or its batches uneven.
            correction = self._unit / _at_least(self._weight, 1e-12)
            for parameter in parameters:
                assert parameter.grad is not None
                parameter.grad.mul_(correction)
        self._in_group = False
        if not optimizers:
            return
        if self._clip is not None:
            for optimizer in optimizers:
                self._scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, self._clip)
        for optimizer in optimizers:
            self._scaler.step(optimizer)
        self._scaler.update()
        self._model.zero_grad()


def _with_gradients(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def _at_least(value: float | Tensor, least: float) -> float | Tensor:
    return value.clamp(min=least) if isinstance(value, Tensor) else max(value, least)


def _describe(loss: object) -> str:
    if not isinstance(loss, Tensor):
        return "nothing" if loss is None else f"a {type(loss).__name__}"
    return f"a tensor of shape {list(loss.shape)}" if loss.numel() != 1 else "a detached tensor"
