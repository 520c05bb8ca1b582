"""Ends a run's processes if their launcher is killed, which gives it no chance to.

This file is run as a script. It reads "+group" and "-group" lines, and when its input closes it
kills the process groups that are left.
"""

import contextlib
import os
import signal
import sys
import time

GRACE_S = 8.0  # For the workers to commit and save, which they begin on their own.


def _is_alive(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


def main() -> None:
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        if line.startswith("+"):
            groups.add(int(line))
        else:
            groups.discard(-int(line))
    deadline = time.monotonic() + GRACE_S
    while (groups := set(filter(_is_alive, groups))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
