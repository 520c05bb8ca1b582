"""The doctor's findings, for a program and for a person."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from paceline._monitor import formatting

FORMAT_VERSION = 1

Check = Literal[
    "ssh", "path", "versions", "devices", "temp", "interface", "coordinator", "peers", "bandwidth"
]
Status = Literal["ok", "warning", "error"]

_HERE = "this machine"
_MAX_TEXT = 600  # A host may say anything.


class Finding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The result of one check on one host."""

    host: str | None = None  # None for the machine that would run the coordinator.
    check: Check
    status: Status
    text: str
    fix: str | None = None  # Given unless it is ok.
    values: dict[str, str | int] = {}


class Report(Struct, frozen=True, kw_only=True):
    """All findings. `--json` prints this, so its fields and a finding's are public."""

    version: int = FORMAT_VERSION
    status: Status
    findings: tuple[Finding, ...]


def ok(check: Check, text: str, **values: str | int) -> Finding:
    return Finding(check=check, status="ok", text=text, values=values)


def warning(check: Check, text: str, fix: str, **values: str | int) -> Finding:
    return Finding(check=check, status="warning", text=text, fix=fix, values=values)


def error(check: Check, text: str, fix: str) -> Finding:
    return Finding(check=check, status="error", text=text, fix=fix)


def report_of(findings: Iterable[Finding]) -> Report:
    listed = tuple(findings)
    seen = {finding.status for finding in listed}
    worst: Status = "error" if "error" in seen else "warning" if "warning" in seen else "ok"
    return Report(status=worst, findings=listed)


def lines(report: Report) -> Iterator[str]:
    width = max((len(finding.check) for finding in report.findings), default=0)
    for host, findings in itertools.groupby(report.findings, lambda finding: finding.host):
        yield _shown(host or _HERE)
        for finding in findings:
            yield f"  {finding.status:<7}  {finding.check:<{width}}  {_shown(finding.text)}"
            if finding.fix:
                yield f"  {'':<7}  {'':<{width}}  fix: {_shown(finding.fix)}"
    statuses = [finding.status for finding in report.findings]
    counts = [
        formatting.count(n, kind) for kind in ("error", "warning") if (n := statuses.count(kind))
    ]
    yield ", ".join(counts) or "no problems found"


def _shown(text: str) -> str:
    return formatting.printable(text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}...")
