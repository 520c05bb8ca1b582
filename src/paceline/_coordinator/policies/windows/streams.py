"""What workers find when they read data whose length and order only reading shows."""

from collections.abc import Mapping

from paceline._coordinator.outbox import Outbox
from paceline._coordinator.policies.windows.ledger import Ledger
from paceline._coordinator.roster import Member
from paceline._protocol.job import Fingerprint, fingerprint_differences
from paceline._protocol.messages import WindowReport


class StreamChecker:
    """A position must mean the same on every worker. Where it plainly does not, the user is told
    once. The run goes on, because a stream that only augments at random looks just the same."""

    def __init__(self, out: Outbox) -> None:
        self._out = out
        self._data_pass = -1
        self._heads: dict[int, Fingerprint] = {}  # By shard, in that lap.
        self._told = False

    def take_in(
        self, reports: Mapping[Member, WindowReport], ledger: Ledger, data_pass: int
    ) -> int:
        """Strike what holds nothing from the ledger, and return how many positions that is."""
        if data_pass != self._data_pass:
            self._data_pass, self._heads = data_pass, {}
        struck = 0
        for member, work in reports.items():
            for shard, head in work.heads.items():
                if fingerprint_differences(head, self._heads.setdefault(shard, head)):
                    self._tell(member, "begins differently")
            for start, end in work.void:
                count = ledger.strike((start, end))
                if 0 < count < end - start:
                    self._tell(member, "ends elsewhere")
                struck += count
        return struck

    def _tell(self, member: Member, how: str) -> None:
        if not self._told:
            self._told = True
            self._out.alert(
                "data",
                f"the data of {member} {how} than on another reading of it, so samples may be "
                "missed or repeated; a stream or sampler must give every worker all of its items "
                "in one order: do not split it by rank, and give its shuffle a seed",
                member.rank,
            )
