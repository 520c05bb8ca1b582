"""The doctor's probe on one host, which stands where a launch's agent would.

Its one argument is the host's name. It never outlives its ssh.
"""

import asyncio
import contextlib
import math
import os
import signal
import sys
import threading
from pathlib import Path
from typing import IO

from paceline._doctor import inventory, meter
from paceline._doctor import questions as q
from paceline._exchange import reach
from paceline._launch import outpost
from paceline._launch.children import Children
from paceline._launch.devices import Device
from paceline._launch.fleets.ssh import shell
from paceline._protocol.errors import PacelineError
from paceline._transport import pipe

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGALRM)


class _Probe:
    """Each answer may rely on those before it having succeeded."""

    def __init__(self, host: str, survey: q.Survey, stack: contextlib.ExitStack) -> None:
        self._host, self._survey, self._stack = host, survey, stack
        self._children = stack.enter_context(Children())
        self._devices: list[Device] = []

    def take(self, question: q.Question, answers: IO[bytes]) -> None:
        """The work is done on another thread, so that this one can always tidy up and go."""
        if isinstance(question, q.TryTorch):  # Or else it could start after the tidying.
            self._trial = inventory.start_trial(self._devices, self._children)
        threading.Thread(target=self._reply, args=(question, answers), daemon=True).start()

    def _reply(self, question: q.Question, answers: IO[bytes]) -> None:
        try:
            answer = self._answer(question)
        except TimeoutError:
            answer = q.Failed("it took too long")
        except EOFError:
            answer = q.Failed("the connection was closed")
        except (OSError, PacelineError) as error:
            answer = q.Failed(inventory.as_text(getattr(error, "strerror", None) or error))
        except Exception as error:  # Drivers and containers have errors of their own.
            answer = q.Failed(inventory.as_text(f"{type(error).__name__}: {error}"))
        with contextlib.suppress(OSError):
            pipe.write(answers, answer)

    def _answer(self, question: q.Question) -> q.Answer:
        match question:
            case q.Survey():
                self._facts, self._devices = inventory.take(self._host, question)
                return self._facts
            case q.TryTorch():
                return inventory.await_trial(self._trial, self._children)
            case q.Connect():
                return self._connect()
            case q.Listen(head):
                self._beacon = reach.Beacon(reach.own_address(self._route, head))
                return q.Listening(self._beacon.address)
            case q.Dial(beacons):
                return q.Dialled(tuple(reach.dial(beacons)))
            case q.Measure():
                return asyncio.run(meter.measure(self._endpoint))

    def _connect(self) -> q.Connected:
        approach, address = self._survey.approach, self._facts.address
        own = address if isinstance(address, str) else None
        relayed = outpost.relayed(
            outpost.candidates(approach), approach.secret, self._host, {}, own
        )
        self._endpoint, post = self._stack.enter_context(relayed)
        self._route = post.route
        return q.Connected(str(self._endpoint.beyond), post.route)


def _serve(answers: IO[bytes], stack: contextlib.ExitStack) -> None:
    question = survey = pipe.read(sys.stdin.buffer, q.Survey)
    if tunnel := survey.approach.tunnel:
        stack.callback(Path(tunnel).unlink, missing_ok=True)
    signal.alarm(math.ceil(survey.patience_s))
    probe = _Probe(sys.argv[1], survey, stack)
    while True:
        probe.take(question, answers)
        question = pipe.read(sys.stdin.buffer, q.Question)


def main() -> None:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(EOFError, OSError, KeyboardInterrupt):
            for signum in _ENDING:
                signal.signal(signum, signal.default_int_handler)
            signal.alarm(round(2 * shell.GREETING_S))
            _serve(shell.greet(), stack)
        for signum in _ENDING:
            signal.signal(signum, signal.SIG_IGN)
    os._exit(0)  # A thread may be stuck in a driver.


if __name__ == "__main__":
    main()
