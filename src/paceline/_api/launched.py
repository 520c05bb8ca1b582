"""Where a launched worker's `Monitor` finds its `Run`. Either may be made first."""

from collections import ChainMap
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from paceline._protocol.messages import Describe
from paceline._protocol.sums import Rollup

if TYPE_CHECKING:
    from paceline._api.run import Run


@dataclass
class _Launched:
    run: "Run | None" = None  # Once it has been entered. There is only ever one.
    told: list[Describe] = field(default_factory=list)  # Before that.
    rollups: ChainMap[str, Rollup] = field(default_factory=ChainMap)  # Each Monitor's.


launched = _Launched()
