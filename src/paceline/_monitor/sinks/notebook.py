"""The report as the output of a notebook's cell."""

import html
import sys
from collections.abc import Callable
from pathlib import Path

from paceline._monitor.sinks import exports
from paceline._monitor.sinks.log import LogReader
from paceline._monitor.sinks.terminal import Terminal
from paceline._run_folder.folder import notebook_shell

_HEIGHT_PX = 900


class NotebookView:
    """Shows the report in a sandboxed frame, at most once in a cell."""

    def __init__(self, page: Callable[[], str | None]) -> None:
        """`page` gives the report as it stands, or None if there is none yet."""
        self._page = page
        self._shown_in_cell: int | None = None

    def html(self) -> str | None:
        """For `_repr_html_`. A cell that has just shown the report does not get it again."""
        shell = notebook_shell()
        if shell and shell.execution_count == self._shown_in_cell:
            return None
        try:
            page = self._page()
        except OSError as error:
            Terminal().warn(f"warning: cannot show the report: {error}")
            return None
        # Without allow-same-origin, the page can reach neither the notebook nor its server.
        return page and (
            f'<iframe sandbox="allow-scripts" title="Paceline report" width="100%" '
            f'height="{_HEIGHT_PX}" style="border: 0" srcdoc="{html.escape(page)}"></iframe>'
        )

    def show(self) -> None:
        """Display the report below the running cell. Outside a notebook this does nothing."""
        if (shell := notebook_shell()) and (frame := self.html()):
            bundle = {"text/html": frame, "text/plain": "<Paceline report>"}
            sys.modules["IPython.display"].display(bundle, raw=True)
            self._shown_in_cell = shell.execution_count


def page_from_log(folder: Path) -> str | None:
    log = LogReader(folder)
    return "".join(exports.report(log.summary(), live=True)) if log else None
