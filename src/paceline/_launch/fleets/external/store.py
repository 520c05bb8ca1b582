"""torchrun's store as a `Board`. It makes no process group, so the script still can."""

import contextlib
import datetime
import functools
from collections.abc import Iterator

from torch._C._distributed_c10d import TCPStore

from paceline._launch.fleets.external.placement import Placement
from paceline._protocol.errors import RunFailed


class StoreBoard:
    path = None

    def __init__(self, placement: Placement, name: str, timeout_s: float) -> None:
        self._placement = placement
        self._key = f"paceline/{placement.job}/{name}"
        self._timeout_s = timeout_s

    def read(self) -> bytes | None:
        with self._store() as store:
            return store.get(self._key) if store.check([self._key]) else None

    def write(self, value: bytes) -> None:
        with self._store() as store:
            store.set(self._key, value)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def _store(self) -> Iterator[TCPStore]:
        placement = self._placement
        try:
            yield _connect(placement, self._timeout_s)
        except RuntimeError as error:
            why = str(error).strip().partition("\n")[0]
            raise RunFailed(
                f"rank {placement.rank} cannot use torchrun's store at {placement.first_node}:"
                f"{placement.store_port} ({why}); see what torchrun printed on that node"
            ) from None


@functools.cache
def _connect(placement: Placement, timeout_s: float) -> TCPStore:
    """With no world size, it is not counted among the clients that `init_process_group` awaits."""
    assert placement.store_port is not None
    return TCPStore(
        placement.first_node,
        placement.store_port,
        is_master=placement.hosts_store,
        timeout=datetime.timedelta(seconds=timeout_s),
        wait_for_workers=False,
        multi_tenant=True,
    )
