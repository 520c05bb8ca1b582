"""Notices whether a stream asks `get_worker_info()` which loader process it is in.

A stream that splits itself and shuffles gives unlike batches in each process, and so does one
that only shuffles. The first must be read from every process and the second from one, and only
the question tells them apart. torch has no hook for it, and scripts import `get_worker_info` by
name, so the class of the object that it returns is swapped, in the loader process alone.
"""

from collections.abc import Callable


def notify_on_use(info: object, notify: Callable[[], None]) -> None:
    """Call `notify` whenever `info.id` or `info.num_workers` is read."""

    def get(self: object, name: str) -> object:
        if name in ("id", "num_workers"):
            notify()
        return object.__getattribute__(self, name)

    watched = type("WorkerInfo", (type(info),), {"__slots__": (), "__getattribute__": get})
    object.__setattr__(info, "__class__", watched)
