"""The doctor's end of the ssh to one host."""

import contextlib
import queue
import threading
from typing import TypeVar

import msgspec

from paceline._doctor import questions as q
from paceline._doctor.chart import Chart, Check
from paceline._launch.children import Children
from paceline._launch.cluster.spec import Cluster
from paceline._launch.fleets.ssh.shell import HostError, Shell

_A = TypeVar("_A", bound=q.Answer)


class Visit:
    """One thread at a time may log in or ask. Any may hang up."""

    def __init__(self, cluster: Cluster, index: int, children: Children) -> None:
        self.chart = Chart(index)
        self._cluster, self._children = cluster, children
        self._lock = threading.Lock()  # Guards the next three.
        self._shell: Shell | None = None
        self._asked = self._hung_up = False
        self._gone = threading.Event()
        self._answers: queue.SimpleQueue[q.Answer | str] = queue.SimpleQueue()  # Text is the end.

    def log_in(self, port: int) -> Shell | None:
        chart = self.chart
        try:
            with self._lock:
                if self._hung_up:
                    return None
                module = "paceline._doctor.probe"
                self._shell = shell = Shell(
                    self._cluster, chart.index, module, self._children, port
                )
            shell.await_greeting()
        except HostError as error:
            chart.refusal, chart.pending = error, None
            self._gone.set()
            return None
        chart.greeted = True
        threading.Thread(target=self._read, args=(shell,), daemon=True).start()
        return shell

    def ask(
        self, check: Check, question: q.Question, kind: type[_A], patience_s: float
    ) -> _A | q.Failed | None:
        """None if the host is lost, which its chart then explains."""
        with self._lock:
            assert self._shell is not None
            self._shell.write(question)
            self._asked = True
            if self._hung_up:
                self._shell.hang_up()
                return None
        self.chart.pending = check
        try:
            answer = self._answers.get(timeout=patience_s)
        except queue.Empty:
            answer = f"no answer in {patience_s:g} s"
        self.chart.pending = None
        if isinstance(answer, (kind, q.Failed)):
            return answer
        self.chart.lost = check, answer if isinstance(answer, str) else "it answered out of turn"
        self.hang_up()
        return None

    def hang_up(self) -> None:
        """It waits for the first question, which names the socket that the probe must remove."""
        with self._lock:
            self._hung_up = True
            if self._shell is None:
                self._gone.set()
            elif self._asked:
                self._shell.hang_up()

    def await_end(self, patience_s: float) -> None:
        self._gone.wait(patience_s)

    def _read(self, shell: Shell) -> None:
        with contextlib.suppress(EOFError, OSError, msgspec.DecodeError):
            while True:
                self._answers.put(shell.read(q.Answer))
        self._answers.put(shell.last_words(shell.wait()))
        self._gone.set()
