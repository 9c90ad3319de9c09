"""A short cut from OTLP JSON text to rows, for the plain reads and writes that fill an export.

Decoding a span makes some forty objects, and that is most of an analysis. But an emitter spells
every such span alike, apart from its values. So the first goes the general way and leaves a
template, and those that match the template give up their values in one step. All else is handed
back. A property test holds the two ways to the same report.
"""

import re
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from msgspec import Raw

from agentidem_otel import attributes as attr

from ..checks.completeness import FINISHED, Members
from ..dialects import contract
from ..model import Operation
from ..readers import otlp_json

_TEXT, _NUMBER, _MICROSECONDS = '([^"]++)', "([0-9]{1,15}+)", "([0-9]{16})[0-9]{3}"
# The values that are taken, in the order in which they are unpacked, and what each must look like.
_PLACE = {
    "traceId": '([^"]{32})',
    "spanId": '([^"]{16})',
    "startTimeUnixNano": _MICROSECONDS,
    attr.INDEX: _NUMBER,
    attr.INVOCATION_ID: _TEXT,
}
_DETAILS = {
    "parentSpanId": '([^"]{16})',
    "endTimeUnixNano": _MICROSECONDS,
    attr.NAME: _TEXT,
    attr.IDENTITY: _TEXT,
    attr.IDENTITY_HASH: "([0-9a-f]{32})",
    attr.LEDGER_ID: _TEXT,
    attr.LEDGER_SEQUENCE: _NUMBER,
    attr.CODE_FILE: _TEXT,
    attr.CODE_LINE: _NUMBER,
}
_TAKEN = _PLACE | _DETAILS
_FIXED = (attr.KIND, attr.STATUS, attr.OBSERVATION)
_VALUE = re.compile(
    r'(?:"key": ?"(?P<key>[^"]*)", ?"value": ?\{"(?:string|int)Value"'
    r'|"(?P<field>traceId|spanId|parentSpanId|\w+TimeUnixNano|name|message)"): ?"(?P<value>[^"]*)"'
)
_MAX_TEMPLATES = 24
_MAX_MISSES_PER_LENGTH = 3
_MAX_LENGTH = 4096


_Pick = Callable[[tuple[str, ...]], Any]
# The matcher; how to pick the place, and a write's details; and its status and observation.
# With nothing to pick, it stands for spans that are known to need the general way.
_Template = tuple[Callable[[str], re.Match[str] | None], _Pick | None, _Pick | None, str, str]

_NO_TEMPLATE: _Template = (lambda text: None, None, None, "", "")


def _template_of(text: str) -> _Template:
    spans = otlp_json.read_span(text.encode(), "", [])
    first = contract.parse(spans[0], []) if spans else None
    is_write = isinstance(first, Operation) and first.kind == attr.WRITE
    shapes = _TAKEN if is_write else _PLACE
    pieces, names, at = [], [], 0
    for found in _VALUE.finditer(text):
        name = found["key"] or found["field"]
        if name not in _FIXED and found["value"]:
            names.append(name)
            shape = _TAKEN.get(name, '[^"]*+')
            pieces += [
                re.escape(text[at : found.start("value")]),
                shape if name in shapes else shape.replace("(", "(?:"),
            ]
            at = found.end("value")
    # The last group is empty, and stands in for each value that this layout lacks.
    match = re.compile("".join([*pieces, re.escape(text[at:]), "()"])).fullmatch
    each_key_once = spans and text.count('"key"') == len(spans[0].attributes)
    if (
        not isinstance(first, Operation)
        or not each_key_once
        or not _is_plain(first, spans[0].attributes, names)
    ):
        return match, None, None, "", ""
    taken = [name for name in names if name in shapes]
    place, details = (
        itemgetter(*(taken.index(name) if name in taken else -1 for name in wanted))
        for wanted in (_PLACE, _DETAILS)
    )
    return match, place, details if is_write else None, first.status, first.observation


def _is_plain(first: Operation, attributes: dict[str, Any], names: list[str]) -> bool:
    """Each value that means anything to us is either fixed, or was found in the text just once."""
    ours = {name for name in attributes if name.startswith(attr.PREFIX) or name in _TAKEN}
    needed = {*_PLACE, *ours - set(_FIXED), *["parentSpanId"] * bool(first.parent_id)}
    if first.kind == attr.WRITE:
        needed |= {attr.NAME, attr.IDENTITY_HASH, "endTimeUnixNano"}
    elif attr.IDENTITY_HASH in attributes:
        return False
    known = needed <= _TAKEN.keys() and attr.ERROR_TYPE not in attributes
    return known and all(
        names.count(name) == (name in needed) for name in needed | set(_TAKEN) - {"endTimeUnixNano"}
    )


class Express:
    def __init__(
        self,
        members_of: Callable[[str, str, str], Members],
        add_writes: Callable[[list[Operation]], None],
    ) -> None:
        self._members_of = members_of
        self._add_writes = add_writes
        self._templates: list[_Template] = []
        # A span's length nearly always tells its template, which saves trying the others.
        self._by_length: dict[int, _Template] = {}
        self._misses: Counter[int] = Counter()

    def __call__(self, raws: list[Raw], environment: str) -> list[Raw]:
        """Make rows of the plain operations, and give back the rest."""
        rest, writes = [], []
        by_length, home, home_trace, marks = self._by_length.get, "", "", []
        for raw in raws:
            text = str(raw, "latin-1")
            match, place, details, status, observation = by_length(len(text), _NO_TEMPLATE)
            if not (found := match(text)):
                match, place, details, status, observation = self._search(text)
                found = match(text)
            if not found or not place or "\\" in text or not text.isascii():
                rest.append(raw)
                continue
            values = found.groups()
            trace_id, span_id, start, index, invocation = place(values)
            span_id, start, index = span_id.lower(), int(start), int(index)
            if invocation != home or trace_id != home_trace:
                home, home_trace = invocation, trace_id
                marks = self._members_of(invocation, trace_id.lower(), "").marks
            marks += (index, span_id, start, FINISHED)
            if details:
                parent, end, name, identity, digest, ledger, sequence, file, line = details(values)
                write = Operation(
                    trace_id.lower(),
                    span_id,
                    start,
                    int(end),
                    attr.WRITE,
                    name,
                    status,
                    observation,
                    index,
                    invocation,
                    "",
                    environment,
                    parent.lower(),
                    identity or None,
                    digest,
                    ledger,
                    int(sequence) if sequence else None,
                    file or None,
                    int(line) if line else None,
                )
                writes.append(write)
        self._add_writes(writes)
        return rest

    def _search(self, text: str) -> _Template:
        length = len(text)
        if attr.KIND not in text or "\\" in text or not text.isascii():
            return _NO_TEMPLATE
        if self._misses[length] >= _MAX_MISSES_PER_LENGTH or length > _MAX_LENGTH:
            return _NO_TEMPLATE
        for template in self._templates:
            if template[0](text):
                self._by_length[length] = template
                return template
        self._misses[length] += 1
        if len(self._templates) < _MAX_TEMPLATES:
            self._templates.append(_template_of(text))
        return _NO_TEMPLATE
