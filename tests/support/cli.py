"""The command within the test's own process, for those that start no worker."""

import sys

import pytest

from paceline._cli.app import main


def paceline_command(*arguments):
    """Returns the exit status."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["paceline", *map(str, arguments)])
        main()
    return ended.value.code
