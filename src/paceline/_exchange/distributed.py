"""The exchange on torch.distributed, made so that no wait for a peer is final."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from paceline._exchange.groups import CONNECT_TIMEOUT_S, GlooGroup, NcclGroup
from paceline._exchange.interface import Abandoned, ExchangeError, Unreachable
from paceline._exchange.reach import Beacon, own_address
from paceline._exchange.rendezvous import Board, LinkStore
from paceline._exchange.staging import Staging
from paceline._protocol.codec import CHUNK_VALUES, Codec
from paceline._protocol.messages import Group, Publish, Route

_POLL_S = 0.02
_ONE_HOP_BYTES = 2**19  # For all members together. Up to here, delays cost more than bytes.

_Native = GlooGroup | NcclGroup


class DistributedExchange:
    """`superseded` says whether the coordinator has moved on. It is polled during every wait."""

    def __init__(
        self,
        device: torch.device,
        timeout_s: float,
        *,
        route: Route,
        publish: Callable[[Publish], None],
        superseded: Callable[[], bool],
    ) -> None:
        self._device = device
        # The coordinator calls a stall first, because it can say whose fault it is.
        self._timeout = timedelta(seconds=timeout_s + CONNECT_TIMEOUT_S)
        self._route = route
        self._publish = publish
        self._superseded = superseded
        self._board = Board()
        self._id: int | None = None
        self._native: _Native | None = None
        self._staging = Staging()
        self._beacon: Beacon | None = None
        # Destroying a group blocks until its work ends, so one that is stuck is kept until then.
        self._stuck: list[tuple[_Native, dist.Work, Tensor]] = []

    def on_publish(self, entry: Publish) -> None:
        """Take a peer's rendezvous entry. It is called from the link's thread."""
        self._board.post(entry)

    def enter(self, group: Group) -> None:
        self._stuck = [entry for entry in self._stuck if not entry[1].is_completed()]
        if group.id == self._id:
            return
        self._leave()
        self._id = group.id
        self._board.retire_before(group.id)
        address = own_address(self._route, group.head)
        # It is there until the next group, so that no peer finds it gone and blames the network.
        self._drop_beacon()
        try:
            self._beacon = Beacon(address) if group.neighbours < group.size else None
        except OSError as error:
            raise ExchangeError(f"cannot listen on {address}: {error.strerror}") from None
        outcome: list[_Native | Exception] = []
        # Connecting blocks, perhaps on a peer that is frozen, so it gets a thread to block.
        thread = threading.Thread(
            target=self._connect,
            args=(group, address, self._beacon, outcome),
            name="paceline-connect",
            daemon=True,
        )
        thread.start()
        while thread.is_alive():
            thread.join(_POLL_S)
            if outcome and not isinstance(outcome[0], Exception):
                self._native = outcome[0]
            if thread.is_alive() and self._superseded():
                self._leave()
                thread.join(_POLL_S)
                raise Abandoned
        if isinstance(last := outcome[-1], Exception):
            self._leave()
            raise last if isinstance(last, Unreachable) else ExchangeError(_first_line(last))
        self._native = last

    def all_reduce(self, tensor: Tensor) -> None:
        native = self._native
        if isinstance(native, GlooGroup) and tensor.nbytes * native.size <= _ONE_HOP_BYTES:
            self._sum_in_one_hop(tensor, native)
            return
        options = dist.AllreduceOptions()
        options.timeout = self._timeout
        self._run(tensor, lambda native, staged: native.backend.allreduce([staged], options))

    def all_reduce_packed(self, packed: Tensor, codec: Codec) -> None:
        """Each member gets one part from all, sums it, and hands the sum round."""
        assert self._native is not None
        backend = self._native.backend
        scatter, gather = dist.AllToAllOptions(), c10d.AllgatherOptions()
        scatter.timeout = gather.timeout = self._timeout
        received = torch.empty_like(packed)
        self._run(packed, lambda *_: backend.alltoall_base(received, packed, [], [], scatter))
        parts, chunk_bytes = (
            received.view(backend.size(), -1),
            CHUNK_VALUES // codec.unit_values * codec.unit_bytes,
        )
        for chunk in parts.split(chunk_bytes, dim=1):
            chunk[0].numpy()[:] = codec.add(row.numpy() for row in chunk)
        sums = list(packed.view(parts.shape))
        self._run(packed, lambda *_: backend.allgather([sums], [parts[0]], gather))

    def broadcast(self, tensor: Tensor, source: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = source
        options.timeout = self._timeout
        self._run(tensor, lambda native, staged: native.backend.broadcast([staged], options))

    def close(self) -> None:
        self._leave()
        self._drop_beacon()
        for entry in self._stuck:
            if not entry[1].is_completed():
                # Leaked on purpose: its destructor would hold up the process's exit.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(entry))
        self._stuck = []

    def _sum_in_one_hop(self, flat: Tensor, native: GlooGroup) -> None:
        """Gloo's ring takes two hops for each member. Here all send to all, and add alike."""
        options = dist.AllToAllOptions()
        options.timeout = self._timeout
        sent = flat.cpu().repeat(native.size)
        received = torch.empty_like(sent)
        self._run(sent, lambda *_: native.backend.alltoall_base(received, sent, [], [], options))
        flat.copy_(functools.reduce(Tensor.add_, received.view(native.size, len(flat))))

    def _connect(
        self, group: Group, address: str, beacon: Beacon | None, outcome: list[_Native | Exception]
    ) -> None:
        store = LinkStore(self._board, group.id, self._publish)
        try:
            if beacon:
                beacon.check_peers(store, group, self._route.relay)
            if group.backend == "gloo":
                outcome.append(GlooGroup(store, group.index, group.size, address))
                return
            torch.cuda.set_device(self._device)
            native = NcclGroup(store, group.index, group.size, address, self._device)
            outcome.append(native)  # From here on, it can be aborted.
            _prove(native, group.size)
        except Exception as error:
            outcome.append(error)

    def _run(self, tensor: Tensor, start: Callable[[_Native, Tensor], dist.Work]) -> None:
        native, work = self._native, None
        assert native is not None
        if not tensor.numel():
            return
        staged = self._stage(tensor, native.device)
        try:
            work = start(native, staged)
            while not native.finished(work, _POLL_S):
                if self._superseded():
                    raise Abandoned
        except BaseException as error:
            if work is not None and not work.is_completed():
                self._stuck.append((native, work, staged))
            self._staging = Staging()
            self._leave()
            if isinstance(error, RuntimeError):
                raise ExchangeError(_first_line(error)) from None
            raise
        if staged is not tensor:
            tensor.copy_(staged)

    def _stage(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The tensor, or a copy where the group can reach it."""
        return tensor.to(device) if device.type == "cuda" else self._staging.on_host(tensor)

    def _drop_beacon(self) -> None:
        if self._beacon:
            self._beacon.close()
        self._beacon = None

    def _leave(self) -> None:
        if self._id is not None:
            self._board.retire_before(self._id + 1)
        if self._native:
            self._native.abort()
        self._id = self._native = None


def _prove(native: NcclGroup, size: int) -> None:
    """NCCL connects on first use, and that is also where a bad set-up shows."""
    ones = torch.ones(8, device=native.device)
    started = time.monotonic()
    work = native.backend.allreduce([ones])
    if not native.finished(work, CONNECT_TIMEOUT_S - (time.monotonic() - started)):
        raise RuntimeError(f"a small all-reduce took over {CONNECT_TIMEOUT_S:g} s")
    if not bool((ones == size).all()):
        raise RuntimeError("a small all-reduce gave a wrong sum")
    native.proven = True


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
