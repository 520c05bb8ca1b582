"""Runs a script as `python SCRIPT` would, but hands its traceback to the launcher.

Fifty workers that hit one bug then show it once. Arguments: REPORT_FD SCRIPT [ARGS...]
"""

import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Literal

import msgspec

from paceline._protocol.errors import FAILED_STATUS, USAGE_STATUS, RunFailed, UsageError


class Failure(msgspec.Struct, frozen=True):
    kind: Literal["script", "usage", "run"]
    text: str
    origin: str  # The same for two workers that hit the same bug.


def _describe(error: Exception) -> Failure:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename in (
        __file__,
        runpy.run_path.__code__.co_filename,
    ):
        trace = trace.tb_next
    frames = traceback.extract_tb(trace)
    if isinstance(error, RunFailed):
        return Failure("run", str(error), str(error))
    if isinstance(error, UsageError):
        return Failure("usage", str(error), str(error))
    origin = repr((type(error).__name__, [(frame.filename, frame.lineno) for frame in frames]))
    text = "".join(traceback.format_exception(type(error), error, trace))
    return Failure("script", text.rstrip().encode(errors="backslashreplace").decode(), origin)


def main() -> None:
    report_fd, sys.argv = int(sys.argv[1]), sys.argv[2:]
    os.set_inheritable(report_fd, False)
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    try:
        runpy.run_path(str(Path(sys.argv[0]).absolute()), run_name="__main__")
    except Exception as error:
        failure = _describe(error)
        try:
            os.write(report_fd, msgspec.json.encode(failure))
        except (OSError, UnicodeError):
            print(failure.text, file=sys.stderr)
        sys.exit(USAGE_STATUS if failure.kind == "usage" else FAILED_STATUS)


if __name__ == "__main__":
    main()
