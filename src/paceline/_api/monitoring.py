"""What `Run` and `Monitor` both offer: the model view, metadata and trends."""

import abc
import os
import warnings
from collections.abc import Mapping
from typing import Any, Literal, get_args

from torch import nn

from paceline._api.trend import Trend, trend_of
from paceline._monitor.model_view.observer import Observer
from paceline._protocol.errors import UsageError
from paceline._protocol.messages import Describe
from paceline._protocol.sums import Rollup

_MAX_METADATA = 1000
_MAX_METADATA_LENGTH = 2000
_MAX_METADATA_DEPTH = 4


class Monitoring(abc.ABC):
    """The methods that `Run` and `Monitor` share."""

    def __init__(self, rollup: Mapping[str, Rollup] | None) -> None:
        self._rollups = _checked(rollup)
        self._metadata_names: set[str] = set()
        self._observer = Observer(self._log_tag, lambda view: self._describe(Describe(model=view)))

    @property
    @abc.abstractmethod
    def history(self) -> list[dict[str, float]]: ...

    def watch(
        self,
        model: nn.Module,
        example: Any = None,
        *,
        label: str | None = None,
        profile: bool = False,
        svg: str | os.PathLike[str] | None = None,
    ) -> None:
        """Draw the model on the dashboard and in the report.

        Args:
            example: One input, a tuple of arguments or a mapping of keywords. It is run once, to
                find the data flow, and leaves no trace on the model.
            profile: Time the modules in the next few training steps, and colour them by it.
            svg: A drawing of your own, as text or a path.
        """
        self._observer.watch(model, example, label=label, profile=profile, svg=svg)

    def tag(self, module: nn.Module, name: str) -> None:
        """Log the mean, std, absmax and share of zeros of this module's output, in training."""
        self._observer.tag(module, name)
        self._rollups.setdefault(f"{name}/absmax", "max")

    def set_metadata(self, values: Mapping[str, Any]) -> None:
        """Show these beside the run, as text. A later call adds to an earlier one."""
        if not isinstance(values, Mapping):
            raise UsageError(
                f"set_metadata takes a mapping, not a {type(values).__name__}; for parsed "
                "arguments, pass vars(args)"
            )
        flat = _flatten(values, "", _MAX_METADATA_DEPTH)
        new = [name for name in flat if name not in self._metadata_names]
        if excess := new[_MAX_METADATA - len(self._metadata_names) :]:
            warnings.warn(
                f"metadata shows at most {_MAX_METADATA:,} values, so those from "
                f"{excess[0]!r:.80} on are left out",
                stacklevel=2,
            )
            for name in excess:
                del flat[name]
        self._metadata_names |= flat.keys()
        self._describe(Describe(metadata=flat))

    def trend(
        self,
        name: str,
        *,
        window: int = 5,
        tolerance: float = 1e-3,
        mode: Literal["min", "max"] = "min",
    ) -> Trend:
        """How a metric has gone over its last `window` epochs.

        Args:
            tolerance: The smallest change that counts, as a share of the metric's size.
            mode: Whether lower or higher is better.
        """
        return trend_of(self.history, name, window, tolerance, mode)

    @abc.abstractmethod
    def _describe(self, description: Describe) -> None: ...

    @abc.abstractmethod
    def _log_tag(self, values: Mapping[str, Any]) -> None: ...


def merged(mapping: object, values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The arguments of `log` as one mapping."""
    if mapping is None:
        return values
    if not isinstance(mapping, Mapping):
        raise UsageError("log takes names and values, as in log(loss=loss)")
    return {**mapping, **values}


def _checked(rollup: object) -> dict[str, Rollup]:
    if not isinstance(rollup, Mapping | None):
        raise UsageError('rollup must map names to rules, as in rollup={"tokens": "sum"}')
    for name, rule in (rollup or {}).items():
        if rule not in get_args(Rollup):
            rules = ", ".join(get_args(Rollup))
            raise UsageError(f"the rollup of {name!r} is {rule!r}, but must be one of {rules}")
    return dict(rollup or {})


def _flatten(values: Mapping[Any, Any], prefix: str, depth: int) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value and depth:
            flat |= _flatten(value, f"{prefix}{key}.", depth - 1)
        else:
            flat[_text(f"{prefix}{key}")] = _text(value)
    return flat


def _text(value: object) -> str:
    text = str(value)
    if len(text) > _MAX_METADATA_LENGTH:
        text = text[: _MAX_METADATA_LENGTH - 3] + "..."
    return text.encode(errors="backslashreplace").decode()
