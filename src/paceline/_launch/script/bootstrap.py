"""Runs a script as `python SCRIPT` would, but hands its traceback to the launcher.

Fifty workers that hit one bug then show it once. Arguments: REPORT_FD SCRIPT [ARGS...]
"""

import os
import sys
import traceback
from types import TracebackType
from typing import Literal, NoReturn

import msgspec

from paceline._launch.script import interpreter
from paceline._protocol.errors import FAILED_STATUS, USAGE_STATUS, RunFailed, UsageError


class Failure(msgspec.Struct, frozen=True):
    """The exception that ended a worker."""

    kind: Literal["script", "usage", "run"]
    text: str
    origin: str  # The same for two workers that hit the same bug.


class _ExceptHook:
    """Reports a fatal error. It replaces Python's own hook, so a script's can pass on to it."""

    def __init__(self, report_fd: int) -> None:
        self._report_fd = report_fd
        self._default = sys.__excepthook__
        self._pid = os.getpid()
        self._fatal: BaseException | None = None
        self._reported = False

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if error is self._fatal and os.getpid() == self._pid:
            self._report(error)
        else:
            self._default(kind, error, trace)

    def end_with(self, error: Exception) -> NoReturn:
        self._fatal = error.with_traceback(_from_the_script(error.__traceback__))
        if isinstance(error, RunFailed | UsageError):
            self._report(error)  # The launcher acts on these, whatever the script's hook does.
        try:
            sys.excepthook(type(error), error, error.__traceback__)
        except Exception:
            traceback.print_exc(chain=False)
            self._report(error)
        sys.exit(USAGE_STATUS if isinstance(error, UsageError) else FAILED_STATUS)

    def _report(self, error: BaseException) -> None:
        if self._reported:
            return
        self._reported, failure = True, _describe(error)
        try:
            os.write(self._report_fd, msgspec.json.encode(failure))
        except (OSError, UnicodeError):
            print(failure.text, file=sys.stderr)


def _from_the_script(trace: TracebackType | None) -> TracebackType | None:
    ours = (__file__, interpreter.__file__, "<frozen importlib")
    while trace and trace.tb_frame.f_code.co_filename.startswith(ours):
        trace = trace.tb_next
    return trace


def _describe(error: BaseException) -> Failure:
    if isinstance(error, RunFailed):
        return Failure("run", str(error), str(error))
    if isinstance(error, UsageError):
        return Failure("usage", str(error), str(error))
    frames = traceback.extract_tb(error.__traceback__)
    origin = repr((type(error).__name__, [(frame.filename, frame.lineno) for frame in frames]))
    text = "".join(traceback.format_exception(error))
    return Failure("script", text.rstrip().encode(errors="backslashreplace").decode(), origin)


def main() -> None:
    report_fd, script, *arguments = sys.argv[1:]
    os.set_inheritable(int(report_fd), False)
    sys.excepthook = sys.__excepthook__ = hook = _ExceptHook(int(report_fd))
    try:
        interpreter.run_as_main(script, arguments)
    except Exception as error:
        hook.end_with(error)


if __name__ == "__main__":
    main()
