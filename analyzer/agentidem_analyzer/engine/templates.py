"""A pattern for the spans that are spelled as one given span is, apart from their values."""

import re
from collections.abc import Callable
from typing import Any

from agentidem_otel import attributes as attr

from ..dialects import contract
from ..model import Operation, Seal
from ..readers import otlp_json

SEAL = "SEAL"
# A template also matches a span that has lost this to a split.
OPENING = '{"traceId":"'

# The matcher; the kind of span, or "" for one that needs the general way; the groups that hold its
# values; and the status and observation, which are part of the pattern.
Template = tuple[Callable[[str], re.Match[Any] | None], str, tuple[int, ...], str, str]

NO_TEMPLATE: Template = (lambda text: None, "", (), "", "")

_TEXT, _NUMBER, _TIME = '([^"]++)', "([0-9]{1,15}+)", "([0-9]{16})[0-9]{3}"
_START, _END, _PARENT = "startTimeUnixNano", "endTimeUnixNano", "parentSpanId"
# What a value must look like for the general way to read it as it stands.
_SHAPES = {
    "traceId": '([^"]{32})',
    "spanId": '([^"]{16})',
    _PARENT: '([^"]{16})',
    attr.IDENTITY_HASH: "([0-9a-f]{32})",
    **dict.fromkeys((_START, _END), _TIME),
    **dict.fromkeys(
        (
            "name",
            attr.INVOCATION_ID,
            attr.DELIVERY_ID,
            attr.NAME,
            attr.IDENTITY,
            attr.LEDGER_ID,
            attr.CODE_FILE,
        ),
        _TEXT,
    ),
    **dict.fromkeys(
        (
            attr.INDEX,
            attr.OPERATION_COUNT,
            attr.UNSETTLED_COUNT,
            attr.LEDGER_SEQUENCE,
            attr.CODE_LINE,
        ),
        _NUMBER,
    ),
}
_FIXED = {attr.KIND, attr.STATUS, attr.OBSERVATION}
_PLACE = ("traceId", "spanId", _START, attr.INDEX, attr.INVOCATION_ID)
# By kind: the values that are taken, in the order in which they are unpacked.
_TAKEN = {
    attr.READ: _PLACE,
    attr.WRITE: (
        *_PLACE,
        _PARENT,
        _END,
        attr.NAME,
        attr.IDENTITY,
        attr.IDENTITY_HASH,
        attr.LEDGER_ID,
        attr.LEDGER_SEQUENCE,
        attr.CODE_FILE,
        attr.CODE_LINE,
    ),
    SEAL: (
        "traceId",
        "spanId",
        _START,
        _END,
        "name",
        attr.INVOCATION_ID,
        attr.OPERATION_COUNT,
        attr.UNSETTLED_COUNT,
        attr.DELIVERY_ID,
    ),
}
_OPTIONAL = {
    _PARENT,
    attr.IDENTITY,
    attr.LEDGER_ID,
    attr.LEDGER_SEQUENCE,
    attr.CODE_FILE,
    attr.CODE_LINE,
    attr.UNSETTLED_COUNT,
    attr.DELIVERY_ID,
}
_VALUE = re.compile(
    r'(?:"key": ?"(?P<key>[^"]*)", ?"value": ?\{"(?:string|int)Value"'
    r'|"(?P<field>traceId|spanId|parentSpanId|\w+TimeUnixNano|name|message)"): ?"(?P<value>[^"]*)"'
)


def template_of(text: str) -> Template:
    """`text` is one span: valid JSON, in ASCII, with no escapes."""
    spans = otlp_json.read_span(text.encode(), "", [])
    row = contract.parse(spans[0], []) if spans else None
    kind = (
        row.kind
        if isinstance(row, Operation)
        else SEAL
        if isinstance(row, Seal) and row.outcome == "succeeded"
        else ""
    )
    wanted = _TAKEN.get(kind, ())
    pieces, names, at = [], [], 0
    for found in _VALUE.finditer(text):
        name = found["key"] or found["field"]
        if name not in _FIXED and found["value"]:
            names.append(name)
            shape = _SHAPES.get(name, '[^"]*+')
            pieces += [
                re.escape(text[at : found.start("value")]),
                shape if name in wanted else shape.replace("(", "(?:"),
            ]
            at = found.end("value")
    if pieces[:1] == [re.escape(OPENING)]:
        pieces[0] = f"(?:{pieces[0]})?+"
    # The last group is empty, and stands in for each value that this layout lacks.
    match = re.compile("".join([*pieces, re.escape(text[at:]), "()"])).fullmatch
    if not wanted or text.count('"key"') != len(spans[0].attributes):
        return match, "", (), "", ""
    ours = {
        n
        for n in spans[0].attributes
        if n.startswith(attr.PREFIX) or n in (attr.ERROR_TYPE, *_SHAPES)
    } - _FIXED
    needed = (set(wanted) - _OPTIONAL) | ours | ({_PARENT} if spans[0].parent_id else set())
    # Each value that means anything is in the text just once, and is taken or does not matter.
    known = ours <= {
        *wanted,
        *(attr.NAME, attr.CODE_FILE, attr.CODE_LINE, attr.DELIVERY_ID) * (kind == attr.READ),
    }
    if not known or any(names.count(name) != (name in needed) for name in {*needed, *wanted}):
        return match, "", (), "", ""
    groups = [name for name in names if name in wanted]
    pick = tuple(1 + (groups.index(name) if name in groups else len(groups)) for name in wanted)
    return match, kind, pick, getattr(row, "status", ""), getattr(row, "observation", "")
