"""The page as one HTML document, for the dashboard and for the report alike."""

import base64
import functools
import hashlib
import importlib.util
import json
from pathlib import Path
from typing import Any

_PAGE = Path(__file__).parent.parent / "page"


def document(update: dict[str, Any] | None) -> str:
    """A report of this update or, without one, a page that follows the event stream."""
    head, scripts, policy = _pieces()
    # With no "<" in it, nothing in the data can end its element.
    data = json.dumps(update, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    connect = "'none'" if update else "'self'"
    slots = {
        "<!-- policy -->": (
            f'<meta http-equiv="Content-Security-Policy" content="{policy}; connect-src {connect}">'
        ),
        "<!-- scripts -->": f'<script id="data" type="application/json">{data}</script>{scripts}',
    }
    for slot, content in slots.items():  # The data goes in last, so it is never searched.
        head = head.replace(slot, content, 1)
    return head


@functools.cache
def _pieces() -> tuple[str, str, str]:
    def read(path: Path) -> str:
        return path.read_text(encoding="utf-8")

    styles = "".join(map(read, sorted(_PAGE.rglob("*.css"))))
    ours = [*sorted(_PAGE.glob("*/*.js")), _PAGE / "main.js"]
    sources = [read(_plotly()), "\n".join(map(read, ours))]
    hashes = " ".join(f"'sha256-{_digest(source)}'" for source in sources)
    # plotly.js adds styles of its own. No script can run but these two.
    policy = (
        f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'"
    )
    head = read(_PAGE / "index.html").replace("<!-- styles -->", f"<style>{styles}</style>")
    # The page runs plotly.js when it first needs a chart.
    scripts = '<script id="plotly" type="text/plain">{}</script><script>{}</script>'
    return head, scripts.format(*sources), policy


def _plotly() -> Path:
    spec = importlib.util.find_spec("plotly")  # Importing it would take far longer.
    if spec is None or spec.origin is None:
        raise FileNotFoundError(0, "the plotly package is not installed")
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


def _digest(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
