"""Runs the `paceline` command in the test's own process, for tests that start no worker."""

import sys

import pytest

from paceline._cli.app import main


def paceline_command(*arguments):
    """Run the command, and return its exit status."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["paceline", *map(str, arguments)])
        main()
    return ended.value.code
