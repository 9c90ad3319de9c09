"""Reading tool spans by example, for the compiled module.

The spans of one tool have one *form*: they differ in their arguments and result, and in attributes
that nobody looks at. So one of them is read here in full. Of each other, the module shows only
those two texts, and it keeps them as they are until the call has to be folded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.rules import ABSENT, ToolRule

from ..dialects import tools
from ..dialects.tool_span import POSITIONAL, ToolSpan, arguments_of, result_of
from ..model.records import Record, Span
from .rows import decode_record
from .units import described_call, sort_of

Glance = Callable[[str | None, str | None], tuple[bytes, list[str]] | None]


class Form(NamedTuple):
    # The places, among its attributes, of those that must be as in the example.
    fixed: list[int]
    arguments: int | None
    result: int | None
    # The example's record, encoded.
    record: bytes
    # Gives a call's sort and hashes, or None if its span must be read in full. A form has none if
    # its spans make no record.
    glance: Glance | None


class Watched(dict[str, Any]):
    """Attributes that remember which of their values were asked for."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        self.read.update(self)
        return super().items()

    def values(self) -> Any:
        self.read.update(self)
        return super().values()


def form_of(
    span: Span, layer: str, tool: ToolSpan, rule: ToolRule | None, *, makes_a_record: bool
) -> Form | None:
    """None if each such span must be read in full. The example's attributes are `Watched`."""
    attributes = span.attributes
    assert isinstance(attributes, Watched)
    if not tools.hands_on_its_texts(span):
        return None
    places, keys = [], list(attributes)
    for text in (tool.arguments, tool.result):
        holders = [n for n, x in enumerate(keys) if x in attributes.read and attributes[x] is text]
        if len(holders) != (text is not None) or not isinstance(text, str | None):
            return None
        places.append(holders[0] if holders else None)
    # With other texts, this is how each call ends whose result is not an error.
    record = tools.as_record(span, layer, ToolSpan(tool.name, None, "", tool.status))
    if record.status != attr.SUCCESS or tool.has_failed:
        return None
    return Form(
        fixed=[n for n, key in enumerate(keys) if key in attributes.read and n not in places],
        arguments=places[0],
        result=places[1],
        record=msgpack.encode(record),
        glance=partial(_glance, sort_of(record), rule) if makes_a_record else None,
    )


def _glance(
    sort: bytes, rule: ToolRule | None, arguments: str | None, result: str | None
) -> tuple[bytes, list[str]] | None:
    if arguments and POSITIONAL in arguments:  # their names are in another attribute
        return None
    given, (returned, is_error) = arguments_of(arguments), result_of(result)
    if is_error:
        return None
    more, hashes = described_call(rule, given, ABSENT if result is None else returned)
    return sort + msgpack.encode((given is None, result is None, more)), hashes


def record_of(
    example: bytes,
    ids: tuple[str, str, str],
    times: tuple[int, int],
    arguments: str | None,
    result: str | None,
) -> Record:
    """For a `ToolCall` of the module's."""
    (trace_id, span_id, parent_id), (start, end) = ids, times
    record = replace(
        decode_record(example), trace_id=trace_id, span_id=span_id, start=start, end=end
    )
    record.parent_id = parent_id
    record.arguments, record.result, _ = tools.captured(ToolSpan(record.name, arguments, result))
    return record
