"""Reads and checks the SVG drawing that a script may give to `watch`."""

import codecs
import os
import re
from pathlib import Path
from xml.parsers import expat

from paceline._protocol.errors import UsageError

MAX_SVG_BYTES = 1_000_000
_NAMESPACE = "http://www.w3.org/2000/svg"
_DECLARATION = re.compile(r"\A\s*(<\?xml\s[^>]*\?>)?\s*")


def read_svg(svg: str | os.PathLike[str]) -> str:
    """SVG text that a browser will show as an image, from text or a path."""
    if isinstance(svg, str) and svg.removeprefix("\ufeff").lstrip().startswith("<"):
        where, data = "svg=", svg.encode(errors="replace")
    elif isinstance(svg, str | os.PathLike):
        where, data = os.fspath(svg), _read(Path(svg))
    else:
        raise UsageError(f"svg= must be SVG text or a path, not a {type(svg).__name__}")
    if len(data) > MAX_SVG_BYTES:
        raise UsageError(
            f"{where} is larger than 1 MB, which is too much to keep in the run's log; "
            "simplify the drawing, or remove the images embedded in it"
        )
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{where} is not UTF-8 text; save the drawing as plain SVG") from None
    return _checked(text, where)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_SVG_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"{path} cannot be read: {error.strerror}; svg= takes SVG text or the path of a file"
        ) from None


def _checked(text: str, where: str) -> str:
    """Refuse or mend whatever a browser would show as a broken image, with no reason given."""
    # The page always encodes it as UTF-8, whatever the declaration says.
    body = _DECLARATION.sub("", text)
    parser = expat.ParserCreate()
    elements: list[tuple[str, dict[str, str], int]] = []

    def opened(name: str, attributes: dict[str, str]) -> None:
        elements.append((name, attributes, parser.CurrentByteIndex))

    parser.StartElementHandler = opened
    try:
        parser.Parse(body, True)
    except expat.ExpatError as error:
        line = error.lineno + text.count("\n") - body.count("\n")
        raise UsageError(
            f"{where} is not well-formed SVG: {expat.ErrorString(error.code)} on line {line}"
        ) from None
    name, attributes, start = elements[0]
    if name.rpartition(":")[2] != "svg":
        raise UsageError(f"{where} is not SVG: it starts with <{name}>, where <svg> is needed")
    if name != "svg" or "xmlns" in attributes:
        return body
    data, end = body.encode(), start + len("<svg")
    return f'{data[:end].decode()} xmlns="{_NAMESPACE}"{data[end:].decode()}'
