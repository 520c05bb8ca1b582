"""Brings up to date whoever lacks the committed model: the new, the late and the repaired."""

from paceline._coordinator.barriers import has_edited
from paceline._coordinator.checkpoints import Checkpoints
from paceline._coordinator.commits.exchanges import Exchanges
from paceline._coordinator.commits.log import CommitLog
from paceline._coordinator.roster import Member, Roster
from paceline._protocol.messages import Group, Transfer
from paceline._protocol.progress import opening


class CatchUp:
    def __init__(
        self, roster: Roster, journal: CommitLog, exchanges: Exchanges, saves: Checkpoints
    ) -> None:
        self._roster = roster
        self._journal = journal
        self._exchanges = exchanges
        self._saves = saves

    def advance(self) -> bool:
        """Send the model, or the primary's `state`, to waiting members that lack it."""
        roster, ready = self._roster, self._roster.ready()
        behind = [
            member
            for member in roster
            if member.arrival
            and (member.needs_state or not member.current)
            and not member.aside
            and not self.can_wait(member)
        ]
        if not behind or not ready:
            return False
        sources = [member for member in ready if not member.needs_state]
        if not sources:
            # Nobody here has the primary's `state`. If the primary is only busy, the next gate
            # sends it. If it is gone, another takes over with its own.
            heir = min(ready, key=lambda member: member is not roster.primary)
            heir.needs_state = False
            if roster.primary is None:
                roster.primary_rank = heir.rank
            return True
        source = min(sources, key=lambda member: member is not roster.primary)
        keeps_state = roster.primary if roster.primary_behind else None

        def command(member: Member, exchange: int, group: Group) -> Transfer:
            receivers = behind if member is source else [member]
            return Transfer(
                exchange=exchange,
                group=group,
                source=self._exchanges.members.index(source),
                model=any(not receiver.current for receiver in receivers),
                state=any(receiver is not keeps_state for receiver in receivers),
            )

        self._exchanges.start([source, *behind], command, lambda _: self._commit(behind))
        return True

    def can_wait(self, member: Member) -> bool:
        """Whether a member that missed only this epoch's gates should first run the top of the
        script's loop. That code expects the model which the member still holds."""
        if member.current or member.arrival is None or member.progress is None:
            return False
        progress, missed = self._journal.progress, member.missed_gate
        if member is self._roster.primary:
            missed = self._roster.primary_behind and not has_edited(member)
        return (
            missed
            and progress.stage != "done"
            and member.arrival.awaits == member.progress.place + 1 == opening(progress.epoch)
        )

    def _commit(self, receivers: list[Member]) -> None:
        for member in receivers:
            member.needs_state = False
            self._journal.tell(member, "apply")
        if self._saves.wanted == "epoch":
            self._saves.after_commit()  # It was waiting for a writer with the primary's `state`.
