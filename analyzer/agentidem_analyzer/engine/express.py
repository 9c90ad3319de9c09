"""A short cut from OTLP JSON text to rows, for the plain spans that fill an export.

Decoding a span makes some forty objects, and that is most of an analysis. But an emitter spells
every such span alike, apart from its values. So the first goes the general way and leaves a
template, and those that match the template give up their values in one step. All else is handed
back. A property test holds the two ways to the same report.
"""

from collections import Counter
from collections.abc import Callable
from itertools import repeat

from msgspec import Raw

from agentidem_otel import attributes as attr

from ..checks.completeness import FINISHED, Members
from ..model import Operation, Seal
from .templates import NO_TEMPLATE, SEAL, Template, template_of

_MAX_TEMPLATES = 24
_MAX_MISSES_PER_LENGTH = 3
_MAX_LENGTH = 4096


class Express:
    def __init__(
        self,
        members_of: Callable[[str, str, str], Members],
        add_writes: Callable[[list[Operation]], None],
        add_seal: Callable[[Seal], None],
    ) -> None:
        self._members_of = members_of
        self._add_writes = add_writes
        self._add_seal = add_seal
        self._templates: list[Template] = []
        # A span's length nearly always tells its template, which saves trying the others.
        self._by_length: dict[int, Template] = {}
        self._misses: Counter[int] = Counter()

    def __call__(self, raws: list[Raw], environment: str) -> list[Raw]:
        """Make rows of the plain spans, and give back the rest."""
        rest, writes = [], []
        by_length, home, home_trace, trace, marks = self._by_length.get, "", "", "", []
        for raw, text in zip(raws, map(str, raws, repeat("latin-1")), strict=True):
            match, kind, pick, status, observation = by_length(len(text), NO_TEMPLATE)
            if not (found := match(text)):
                match, kind, pick, status, observation = self._search(text)
                found = match(text)
            if not found or not kind or "\\" in text or not text.isascii():
                rest.append(raw)
                continue
            if kind == attr.READ:
                trace_id, span_id, start, index, invocation = found.group(*pick)
            elif kind == SEAL:
                trace_id, span_id, start, end, name, invocation, total, unsettled, delivery = (
                    found.group(*pick)
                )
                ids = (invocation, trace_id.lower(), span_id.lower())
                self._add_seal(
                    Seal(
                        *ids,
                        name,
                        int(start),
                        int(end),
                        "",
                        delivery,
                        int(total),
                        int(unsettled or 0),
                        "succeeded",
                    )
                )
                continue
            else:
                (
                    trace_id,
                    span_id,
                    start,
                    index,
                    invocation,
                    parent,
                    end,
                    name,
                    identity,
                    digest,
                    ledger,
                    sequence,
                    file,
                    line,
                ) = found.group(*pick)
            if invocation != home or trace_id != home_trace:
                home, home_trace, trace = invocation, trace_id, trace_id.lower()
                marks = self._members_of(invocation, trace, "").marks
            marks += (
                index := int(index),
                span_id := span_id.lower(),
                start := int(start),
                FINISHED,
            )
            if kind == attr.WRITE:
                write = Operation(
                    trace,
                    span_id,
                    start,
                    int(end),
                    kind,
                    name,
                    status,
                    observation,
                    index,
                    home,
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

    def _search(self, text: str) -> Template:
        length = len(text)
        if self._misses[length] >= _MAX_MISSES_PER_LENGTH or length > _MAX_LENGTH:
            return NO_TEMPLATE
        if attr.INVOCATION_ID not in text or "\\" in text or not text.isascii():
            return NO_TEMPLATE
        for template in self._templates:
            if template[0](text):
                self._by_length[length] = template
                return template
        self._misses[length] += 1
        if len(self._templates) < _MAX_TEMPLATES:
            self._templates.append(template_of(text))
        return NO_TEMPLATE
