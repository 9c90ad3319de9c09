"""A short cut from OTLP JSON text to rows, for the plain spans that fill an export.

Decoding a span makes some forty objects, and that is most of an analysis. But an emitter spells
every such span alike, apart from its values. So the first goes the general way and leaves a
template, and those that match the template give up their values in one step. All else is handed
back. A property test holds the two ways to the same report.
"""

import re
from collections import Counter
from collections.abc import Callable
from itertools import repeat
from typing import Any

from msgspec import Raw

from agentidem_otel import attributes as attr

from ..checks.completeness import FINISHED, Members
from ..model import Operation, Seal
from ..readers import otlp_json
from .templates import NO_TEMPLATE, OPENING, SEAL, Template, template_of

_Match = tuple[Template, re.Match[Any]]

_BETWEEN_SPANS = f",{OPENING}"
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

    def take(self, raws: list[Raw], environment: str) -> list[Raw]:
        """Make rows of the plain spans, and give back the rest."""
        texts = list(map(str, raws, repeat("latin-1")))
        plain = [text if text.isascii() and "\\" not in text else "" for text in texts]
        matches, others = self._match(plain, learn=True)
        self._add(matches, environment)
        return [raws[at] for at in others]

    def skim(self, document: bytes) -> tuple[bytes, int]:
        """The same for a batch that is yet to be parsed: what is left, and how many went."""
        if not document.isascii() or b"\\" in document:
            return document, 0
        pieces = document.decode().split(_BETWEEN_SPANS)
        matches, others = self._match(pieces, learn=False)
        rest = _BETWEEN_SPANS.join([pieces[at] for at in others]).encode()
        # The matched pieces are valid JSON. If the rest is too, then so was the batch.
        environment = otlp_json.only_environment(rest) if others[:1] == [0] else None
        if environment is None:
            return document, 0
        self._add(matches, environment)
        return rest, len(matches)

    def _match(self, texts: list[str], *, learn: bool) -> tuple[list[_Match], list[int]]:
        matches, others, by_length = [], [], self._by_length.get
        for at, text in enumerate(texts):
            template = by_length(len(text), NO_TEMPLATE)
            if not (found := template[0](text)):
                template = self._search(text, learn)
                found = template[0](text)
            if found and template[1]:
                matches.append((template, found))
            else:
                others.append(at)
        return matches, others

    def _add(self, matches: list[_Match], environment: str) -> None:
        writes, home, home_trace, trace, marks = [], "", "", "", []
        for (_, kind, pick, status, observation), found in matches:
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

    def _search(self, text: str, learn: bool) -> Template:
        length = len(text)
        if self._misses[length] >= _MAX_MISSES_PER_LENGTH or length > _MAX_LENGTH:
            return NO_TEMPLATE
        if attr.INVOCATION_ID not in text:
            return NO_TEMPLATE
        for template in self._templates:
            if template[0](text):
                self._by_length[length] = template
                return template
        self._misses[length] += learn
        if learn and len(self._templates) < _MAX_TEMPLATES:
            self._templates.append(template_of(text))
        return NO_TEMPLATE
