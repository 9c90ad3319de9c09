"""The compiled module's decoder, in the map stage.

It takes the spans that follow the contract plainly, and those that mean nothing to us, and makes
packed rows of them. It leaves all the others for Python.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from agentidem_otel import attributes as attr

from ..checks.anomalies.ledger import LedgerKey, SequenceRange
from ..checks.totals import Totals
from ..dialects import client_spans, context, contract, tools, unknown
from ..dialects.context import Labelled
from ..dialects.frameworks import openinference
from ..dialects.services import Services
from ..dialects.survey import ToolSeen
from ..model.records import Record, Span
from ..readers.formats import otlp_json, otlp_protobuf
from ..readers.formats.jaeger_json import WARNINGS
from ..readers.read_state import Origin, ProblemError
from .compiled import require
from .forms import Form, Watched
from .job import Job
from .rows import (
    ONE_FOR_EACH_GROUP,
    Outbox,
    Stage,
    decode_record,
)
from .sifting import layered_record, unpack
from .units import piece_of

if TYPE_CHECKING:
    from .._compiled import Decoder


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """The attributes that the decoder looks at."""

    # The contract's, each with the name of its field.
    contract: dict[str, str]
    # Those that a finding carries, and what it calls each. A later one wins over an earlier.
    labels: list[tuple[str, str]]
    # A span with one of these is left for Python, unless it has one of the values listed.
    signs: dict[str, tuple[str, ...]]
    # A request is left for Python if `Settings.may_write` says so. That is not asked of a harmless
    # method, unless its address has one of `writing_hosts` in it.
    methods: tuple[str, ...]
    harmless_methods: list[str]
    writing_hosts: tuple[str, ...]
    urls: tuple[str, ...]
    # So is a span if `Settings.has_a_rule` says so of its name, or of an attribute whose key has
    # one of these endings, but for its case, dots and underscores.
    name_endings: tuple[str, ...]
    has_rules: bool


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the decoder is given. It asks the functions, so that their rules have one home."""

    vocabulary: Vocabulary
    partitions: int
    keeps_reads: bool
    keeps_parents: bool
    origin_of: Callable[[bytes, bool], Origin | None]
    is_scrubbed: Callable[[str], bool]
    label_text: Callable[[str], str]
    may_write: Callable[[str, str], bool]
    has_a_rule: Callable[[str], bool]
    sort_of: Callable[[dict[str, Any]], tuple[bytes | None, bool]]
    form_of: Callable[..., Form | None] | None


def decoder_for(
    job: Job,
    sort_of: Callable[[Record], tuple[bytes | None, bool]],
    form_of: Callable[[Span], Form | None],
) -> "Decoder":
    require()
    from .._compiled import Decoder

    signs: dict[str, tuple[str, ...]] = {
        WARNINGS: (),
        client_spans.RPC_METHOD: (),
        attr.UNHOOKED: (),
    }
    if job.tool_rules:
        signs |= tools.SIGNS | {openinference.CREW: ()}
    vocabulary = Vocabulary(
        contract=contract.FIELD_NAMES,
        labels=list(context.names_of(job.attributes).items()),
        signs=signs,
        methods=client_spans.HTTP_METHODS,
        harmless_methods=client_spans.harmless_methods(job.request_rules),
        writing_hosts=job.settings.catalogue.hosts_that_write_by_get,
        urls=client_spans.URLS,
        name_endings=unknown.NAME_ENDINGS,
        has_rules=bool(job.tool_rules),
    )
    return Decoder(
        Settings(
            vocabulary=vocabulary,
            partitions=job.partitions,
            keeps_reads=job.keeps_reads,
            keeps_parents=job.keeps_parents,
            origin_of=_origin_of,
            is_scrubbed=attr.is_scrubbed,
            label_text=context.label_text,
            may_write=partial(client_spans.may_write, rules=job.request_rules),
            has_a_rule=lambda name: unknown.ruled_name(name, job.tool_rules) is not None,
            sort_of=lambda fields: sort_of(layered_record(fields)),
            form_of=partial(_form_of, form_of) if job.packs_all else None,
        )
    )


class PackingOutbox(Outbox):
    """It has the decoder pack the rows of traces, so that those can be set aside with its own."""

    def __init__(self, job: Job, decoder: "Decoder") -> None:
        super().__init__(job.partitions)
        # It holds the mapper, which holds this. A worker never collects cycles.
        self._decoder: Decoder = weakref.proxy(decoder)
        self._piece_of = partial(piece_of, services=Services(job.settings), rules=job.tool_rules)

    def send_to_trace(self, record: Record) -> None:
        piece = self._piece_of(record) if record.layer or record.request else None
        if piece is None or not self._decoder.offer_piece(piece):
            super().send_to_trace(decode_record(piece[-1]) if piece else record)

    def send_client_span(self, record: Record) -> None:
        if not self._decoder.offer_piece(self._piece_of(record)):
            super().send_client_span(record)

    def send_link(
        self, trace_id: str, span_id: str, parent_id: str, labelled: Labelled | None
    ) -> None:
        labels = labelled and (labelled.start, labelled.end, list(labelled.values.items()))
        if not self._decoder.offer_link(((trace_id, span_id, parent_id), labels)):
            super().send_link(trace_id, span_id, parent_id, labelled)


def _form_of(
    read: Callable[[Span], Form | None],
    name: str,
    is_server: bool,
    origin: dict[str, Any],
    pairs: list[tuple[str, Any]],
) -> Form | None:
    if len(attributes := Watched(pairs)) < len(pairs):  # a key is there twice
        return None
    return read(Span("", "", "", name, 0, 0, attributes, is_server=is_server, **origin))


def _origin_of(resource: bytes, is_json: bool) -> Origin | None:
    try:
        read = otlp_json.read_resource if is_json else otlp_protobuf.read_resource
        return read(resource)
    except ProblemError:
        return None  # Python then reads the whole document, and says what is wrong


def finish_mapping(decoder: "Decoder", job: Job, totals: Totals, outbox: Outbox) -> None:
    mapped, seen = decoder.finish(), totals.input
    if job.partitions == ONE_FOR_EACH_GROUP:
        unpack(mapped["traces"], mapped["invocations"], outbox)
    else:
        outbox.add_packed(Stage.TRACES, mapped["traces"])
        outbox.add_packed(Stage.INVOCATIONS, mapped["invocations"])
    seen.note_period(list(mapped["period"] or ()))
    if job.settings.grace:
        seen.note_end_times(list(mapped["end_times"] or ()))
    for ledger_id, run_id, ranges in mapped["ledgers"]:
        known = seen.ledgers.setdefault(LedgerKey(ledger_id, run_id), [])
        known += map(SequenceRange._make, ranges)
    seen.marked_writes |= mapped["writes"]
    for name, count in mapped["operations"].items():
        totals.tools.setdefault(name, ToolSeen()).own_records += count
