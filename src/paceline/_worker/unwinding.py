"""Tells a `break` from an exception, inside a generator that is being closed.

Python drops a loop's iterator in the same way for both. They must be told apart at that moment:
after a `break`, the very next line of the script expects the committed model, while a worker that
is crashing must not end the epoch for everyone. The exception is hidden while the generator
closes, but its traceback already refers to the frame that it is passing through.
"""

import dis
import gc
import inspect
from types import FrameType, TracebackType

_SUSPENDED = {dis.opmap["YIELD_VALUE"], dis.opmap["RESUME"]}


def may_be_raising(frame: FrameType | None) -> bool:
    """`frame` is the one that dropped the generator. An exception that it once caught and still
    keeps gives a false True, so True must mean only "decide later"."""
    frames = []
    while frame is not None:
        frames.append(frame)
        # A wrapper such as tqdm is a generator too, and is being closed by the frame above it.
        frame = frame.f_back if _is_generator(frame) else None
    return not frames or any(
        isinstance(referrer, TracebackType) and not _is_being_closed(referrer)
        for referrer in gc.get_referrers(*frames)
    )


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _is_being_closed(traceback: TracebackType) -> bool:
    frame = traceback.tb_frame
    return _is_generator(frame) and frame.f_code.co_code[traceback.tb_lasti] in _SUSPENDED
