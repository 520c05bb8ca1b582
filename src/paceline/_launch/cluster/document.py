"""YAML or JSON as dicts, lists and text, with the line of each field.

Scalars stay text: YAML's own typing would make `1.10` a float and a host called `no` a boolean.
"""

import json
import re
from typing import Any

import yaml

from paceline._launch.cluster.fields import Origin, clipped, joined, quoted
from paceline._protocol.errors import UsageError

MAX_DEPTH = 20
MAX_WRITTEN_VALUES = 100_000
MAX_EXPANDED_VALUES = 250_000
MAX_EXPANDED_CHARACTERS = 10_000_000

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + kind for kind in ("str", "int", "float", "bool", "null", "seq", "map")}
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep"


class Null(str):
    """What YAML reads as no value, as it was written: nothing, `null` or `~`."""


class _Refused(Exception):
    def __init__(self, line: int, problem: str) -> None:
        self.line = line
        self.problem = problem


def parse(text: str, name: str, *, must_be_json: bool) -> tuple[object, Origin]:
    try:
        root = _compose(_json_as_yaml(text, must_be_json))
        expansion = _Expansion(1 if root is None else _line(root))
        value = None if root is None else expansion.value(root, "", 0)
    except _Refused as refused:
        raise UsageError(f"{name}:{refused.line}: {refused.problem}") from None
    return value, Origin(name, expansion.lines)


def _json_as_yaml(text: str, must_be_json: bool) -> str:
    """`json` gives no lines, so JSON is respelled where YAML would refuse or misread it."""
    try:
        json.loads(text, parse_int=str)
    except RecursionError:
        raise _Refused(1, _TOO_DEEP) from None
    except json.JSONDecodeError as error:
        if must_be_json and text.strip():
            problem = f"this is not valid JSON: {error.msg.removesuffix(' at')} at column"
            hint = "JSON has double quotes, no comments and no comma before a closing bracket"
            raise _Refused(error.lineno, f"{problem} {error.colno}; {hint}") from None
        return text
    # In valid JSON, tabs and line ends are outside strings, and these characters are inside them.
    text = re.sub("[\x7f-\x9f\u2028\u2029\ufffe\uffff]", lambda m: f"\\u{ord(m[0]):04x}", text)
    return re.sub(r'"( *[\r\n][ \r\n]*):', r'":\1', text.replace("\t", " "))


def _compose(text: str) -> yaml.Node | None:
    try:
        composer = _Composer(text)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        found = clipped(text[error.position])
        raise _Refused(line, f"there is a control character, {found}; remove it") from None
    try:
        return composer.get_single_node()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except (ValueError, OverflowError):  # PyYAML lets these out, for "\UFFFFFFFF" among others.
        raise _Refused(composer.line + 1, "this is not valid YAML: a number is too large") from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> _Refused:
    mark, start = error.problem_mark, error.context_mark
    assert mark is not None
    if text[mark.index : mark.index + 1] == "\t":
        return _Refused(mark.line + 1, "YAML does not allow tabs here; replace them with spaces")
    # Text pasted from a web page has these, and the parser trips over them some lines later.
    if pasted := re.search(r"(?m)^[ -]*(\w+:)?\xa0", text[: mark.index + 1]):
        line = text.count("\n", 0, pasted.start()) + 1
        return _Refused(line, "there is a no-break space; replace it with a plain one")
    context = error.context or ""
    if context and start is not None and start.line != mark.line:
        context += f" from line {start.line + 1}"
    problem = clipped(", ".join(filter(None, (context, error.problem))), 160)
    return _Refused(
        mark.line + 1,
        f"this is not valid YAML at column {mark.column + 1} ({problem}); "
        "check the indentation, colons, brackets and quotes",
    )


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


class _Composer(yaml.SafeLoader):
    """Stops at a limit while it parses, before the time or the stack is spent."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text
        self._depth = 0
        self._values = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        line, tag = event.start_mark.line + 1, getattr(event, "tag", None)
        if tag is not None and tag not in _PLAIN_TAGS:
            shown = clipped(tag.replace(_TAG, "!!"))
            raise _Refused(line, f"the tag {shown} is not allowed; remove it, or quote the value")
        if isinstance(index, yaml.ScalarNode) and not self._has_colon(index, event):
            # {A: x,y} is valid YAML, but cuts A short and adds an empty key y.
            problem = f"{quoted(index.value.partition('=')[0])} is not written as key: value"
            raise _Refused(_line(index), f"{problem}; inside {{}}, quote a value that has a comma")
        self._values += 1
        if self._values > MAX_WRITTEN_VALUES:
            raise _Refused(line, f"the file has more than {MAX_WRITTEN_VALUES:,} keys and values")
        if self._depth > MAX_DEPTH:
            raise _Refused(line, _TOO_DEEP)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _has_colon(self, key: yaml.Node, value: Any) -> bool:
        return self._text.rfind(":", key.end_mark.index, value.start_mark.index) >= 0


class _Expansion:
    """Follows aliases and merge keys, by which a small file can stand for an endless one."""

    def __init__(self, first_line: int) -> None:
        self.lines = {"": first_line}
        self._values = 0
        self._characters = 0

    def value(self, node: yaml.Node, field: str, depth: int) -> object:
        self._count(node, depth)
        if isinstance(node, yaml.ScalarNode):
            return _text(node)
        if isinstance(node, yaml.SequenceNode):
            return [
                self._child(item, item, f"{field}[{index}]", depth)
                for index, item in enumerate(node.value)
            ]
        return {
            name: self._child(key, value, joined(field, clipped(name)), depth)
            for name, (key, value) in self._entries(node, field, depth).items()
        }

    def _child(self, start: yaml.Node, node: yaml.Node, field: str, depth: int) -> object:
        self.lines[field] = _line(start)
        return self.value(node, field, depth + 1)

    def _entries(
        self, node: yaml.Node, field: str, depth: int
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A mapping's own keys beat merged ones, and an earlier merge beats a later one."""
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._count(key, depth)
            if not isinstance(key, yaml.ScalarNode):
                problem = f"{field or 'the file'} has a list or a mapping as a key"
                raise _Refused(_line(key), f"{problem}; a key is a name")
            if (name := str(_text(key))) in own:
                problem = f"is given twice, first on line {_line(own[name][0])}; keep one"
                raise _Refused(_line(key), f"{joined(field, clipped(name))} {problem}")
            own[name] = key, value
        if "<<" not in own:
            return own
        key, merged = own.pop("<<")
        for source in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
            self._count(source, depth + 1)
            if not isinstance(source, yaml.MappingNode):
                problem = "must be the alias of a mapping, as in <<: *name"
                raise _Refused(_line(key), f"{joined(field, '<<')} {problem}")
            for name, entry in self._entries(source, field, depth + 1).items():
                own.setdefault(name, entry)
        return own

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > MAX_DEPTH:
            raise _Refused(_line(node), f"{_TOO_DEEP}; look for an alias that refers to itself")
        if self._values > MAX_EXPANDED_VALUES or self._characters > MAX_EXPANDED_CHARACTERS:
            raise _Refused(
                _line(node),
                f"aliases expand the file beyond {MAX_EXPANDED_VALUES:,} keys and values or "
                f"{MAX_EXPANDED_CHARACTERS:,} characters; use fewer of them",
            )


def _text(node: yaml.ScalarNode) -> str:
    if node.tag == _TAG + "null":
        return Null(node.value)
    # JSON escapes a character beyond U+FFFF as two halves, which PyYAML leaves apart.
    halves: bytes = node.value.encode("utf-16-le", "surrogatepass")
    return halves.decode("utf-16-le", "surrogatepass")
