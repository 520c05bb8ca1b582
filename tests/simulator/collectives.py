"""Simulated all-reduces and broadcasts. Each member gets its result at a moment of its own."""

import itertools

from paceline._protocol.messages import ExchangeFailed, PeerUnreachable, Reduce


class Collectives:
    def __init__(self, world):
        self.backends = []  # Of each collective that was begun.
        self.stalls = lambda command: False
        self.fails = lambda command: False
        self.cannot_reach = lambda worker, peer: False
        self.duration_s = lambda members: world.exchange_s
        self._world = world
        self._open = {}

    def enter(self, worker, command):
        if command.exchange not in self._open:
            self.backends.append(command.group.backend)
        entered = self._open.setdefault(command.exchange, {})
        assert command.group.index not in entered
        entered[command.group.index] = (worker, command, worker.model, worker.module, worker.state)
        if len(entered) < command.group.size or self.stalls(command):
            return
        parts = [entered[index] for index in range(command.group.size)]
        members = [part[0] for part in parts]
        failed = self.fails(command)
        pairs = itertools.product(members, range(len(members)))
        direct = command.group.backend != "hub"
        cut_off = [(m, i) for m, i in pairs if direct and self.cannot_reach(m, members[i])]
        for member, index in cut_off:
            addresses = (each.script.route(each).address for each in (member, members[index]))
            report = PeerUnreachable(command.exchange, index, *addresses, "no answer")
            self._world.later(1, self._finish, member, command, [], report, owner=member)
        for member, own, *_ in parts if not cut_off else ():
            result = _reduced(parts) if isinstance(own, Reduce) else _received(parts, own)
            delay_s = self.duration_s(members) * self._world.rng.uniform(0.9, 1.1)
            result = ExchangeFailed(own.exchange, "a simulated fault") if failed else result
            self._world.later(delay_s, self._finish, member, own, members, result, owner=member)

    def _finish(self, worker, command, members, result):
        if not all(member.alive for member in members) and self._world.rng.random() < 0.7:
            result = ExchangeFailed(command.exchange, "connection reset by peer")
        worker.exchanger.on_result(command.exchange, result)
        worker.wake()


def _reduced(parts):
    base = parts[0][2]
    assert all(model == base for _, _, model, _, _ in parts), "changes to different models"
    merged, counts = base, []
    for _, command, _, module, _ in parts:
        assert not (module.nan and command.weight), "a NaN is in the sum"
        new = module.since(base)
        counts.append(sum(mask.bit_count() for mask in new.values()) if command.weight else 0)
        for data_pass, mask in new.items() if command.weight else ():
            merged = merged.trained_on(data_pass, mask)
    for (_, command, *_), count in zip(parts, counts, strict=True):
        assert abs(command.weight - count / sum(counts)) < 1e-9, "a weight is not a share"

    def apply(replica):
        replica.model = replica.module = merged

    return apply


def _received(parts, command):
    _, sent, model, _, state = parts[command.source]
    assert sent.model >= command.model and sent.state >= command.state

    def apply(replica):
        if command.model:
            replica.model = replica.module = model
        if command.state:
            replica.state = state

    return apply
