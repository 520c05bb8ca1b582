"""`fit`'s training step: precision, accumulation and clipping."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._protocol.errors import UsageError
from paceline._worker.runtime import WorkerRuntime

Precision = Literal["fp32", "bf16", "fp16"]
Step = Callable[[Any, Any], Any]

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Stepper:
    """Runs `fit`'s steps. Its `state_dict` takes the loss scale of fp16 into checkpoints."""

    def __init__(self, precision: Precision, clip: float | None) -> None:
        self._dtype = DTYPES[precision]
        self._clip = clip
        self._scaler = torch.amp.GradScaler("cpu", enabled=False)

    def bind(self, runtime: WorkerRuntime) -> None:
        """Finish setting up. Only a `Run` knows the device, and it needs this object first."""
        self._runtime, self._model = runtime, runtime.replica.model
        self._device = device = runtime.environment.device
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

    def train(self, step: Step, batch: Any) -> Mapping[str, Any]:
        """Do a batch's forward and backward pass, and the update if it ends its group."""
        values = self.call(step, batch)
        loss, weight = values.get("loss"), None
        if type(loss) is tuple and len(loss) == 2:
            loss, weight = loss
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise UsageError(
                f"step gave {_describe(loss)} as the loss, but must give one number with a "
                'gradient: alone, or in a mapping such as {"loss": loss, "accuracy": accuracy}'
            )
        self._runtime.backward(self._scaler.scale(loss), weight)
        if self._runtime.driver.should_step:
            self._update()
        return values

    def _update(self) -> None:
        optimizers = [
            each for each in self._runtime.replica.optimizers.all if _with_gradients(each)
        ]
        parameters = list({p: None for each in optimizers for p in _with_gradients(each)})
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


def _describe(loss: object) -> str:
    if not isinstance(loss, Tensor):
        return "nothing" if loss is None else f"a {type(loss).__name__}"
    return f"a tensor of shape {list(loss.shape)}" if loss.numel() != 1 else "a detached tensor"
