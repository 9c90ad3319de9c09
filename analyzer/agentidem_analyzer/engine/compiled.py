"""The engine's use of the compiled module, which only ever saves time.

Its decoder takes the spans that follow the contract plainly, and those that mean nothing to us, and
makes packed rows of them. In each later stage it *sifts* those rows: it counts the groups about
which there is plainly nothing to say, and hands the rest to Python as ordinary rows. A group that
Python has any row of is always handed over.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from agentidem_otel import attributes as attr

from ..checks import findings
from ..checks.anomalies.ledger import LedgerKey, SequenceRange
from ..checks.invocation import Invocation, Member
from ..checks.totals import Context, Totals
from ..checks.trust import FOR_EVER
from ..checks.write import needs_every_write, note_writes
from ..dialects import client_spans, context, contract, tools, unknown
from ..dialects.context import Labelled
from ..dialects.folding import Layers
from ..dialects.frameworks import openinference
from ..dialects.survey import ToolSeen
from ..errors import AgentidemError
from ..model.records import Record, RequestFacts, Seal
from ..model.resends import in_order
from ..readers.formats import otlp_json, otlp_protobuf
from ..readers.formats.jaeger_json import WARNINGS
from ..readers.read_state import Origin, ProblemError
from . import units
from .job import Job
from .rows import (
    ONE_FOR_EACH_GROUP,
    InvocationRows,
    Outbox,
    Partition,
    Stage,
    Trace,
    TraceRows,
    WriteRows,
    decode_record,
)
from .traces import TraceStage

if TYPE_CHECKING:
    from .._compiled import Decoder, _Traces

SWITCH_OFF = "AGENTIDEM_PURE_PYTHON"
HOW_TO_BUILD = "install agentidem-otel again where cargo, Rust's build tool, is on PATH"
_MOST_PLANS = 10_000


def is_switched_off() -> bool:
    return os.environ.get(SWITCH_OFF, "").strip().lower() not in ("", "0", "false", "no")


def is_available() -> bool:
    """Whether the module was built for this installation, and is not switched off."""
    if is_switched_off():
        return False
    try:
        import_module("agentidem_analyzer._compiled")
    except ImportError:
        return False
    return True


def _require() -> None:
    """Every process of a job must be able to read the rows that the others pack."""
    if not is_available():
        raise AgentidemError(
            f"a worker lacks the compiled module. Install it there too, or set {SWITCH_OFF}=1 here"
        )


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


def decoder_for(job: Job, sort_of: Callable[[Record], tuple[bytes | None, bool]]) -> "Decoder":
    _require()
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
            sort_of=lambda fields: sort_of(_layered(fields)),
        )
    )


def _origin_of(resource: bytes, is_json: bool) -> Origin | None:
    try:
        read = otlp_json.read_resource if is_json else otlp_protobuf.read_resource
        return read(resource)
    except ProblemError:
        return None  # Python then reads the whole document, and says what is wrong


def finish_mapping(decoder: "Decoder", job: Job, totals: Totals, outbox: Outbox) -> None:
    mapped, seen = decoder.finish(), totals.input
    if job.partitions == ONE_FOR_EACH_GROUP:
        _unpack(mapped["traces"], mapped["invocations"], outbox)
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


def _unpack(
    traces: dict[str, list[bytes]], invocations: dict[str, list[bytes]], outbox: Outbox
) -> None:
    """As Python's own rows, for a caller that keeps every group."""
    from .._compiled import sift_invocations, sift_traces

    handed = sift_traces(wanted=None, partitions=1, **traces)
    for record in _all_records(handed):
        outbox.send_to_trace(record)
    for seal in (Seal(**each) for each in handed["seals"]):
        outbox.for_trace(seal.trace_id).seals.append(seal)
    for trace_id, parents in handed["parents"].items():
        for span_id, parent_id in parents.items():
            outbox.note_parent(trace_id, span_id, parent_id)
    for trace_id, spans in handed["labelled"].items():
        labelled = outbox.for_trace(trace_id).labelled.setdefault(trace_id, [])
        labelled += (Labelled(**each) for each in spans)
    for fields in sift_invocations(wanted=None, partitions=1, **invocations)[
        "invocations"
    ].values():
        each = _invocation(fields)
        outbox.for_invocation(each.invocation_id, each.trace_id, each.run_id).merge(each)


def sift_traces(
    job: Job,
    stage: TraceStage,
    parts: list[TraceRows],
    traces: defaultdict[str, Trace],
    totals: Totals,
    outbox: Outbox,
) -> None:
    """Leave in `traces` those that are not plain, each with its packed rows."""
    packed = _packed_in(parts)
    may_offer = job.compiled and job.partitions != ONE_FOR_EACH_GROUP and not job.needs_histories
    offers = {x: units.offer(x, trace, stage) for x, trace in traces.items()} if may_offer else {}
    offered = list(filter(None, offers.values()))
    if not packed and not offered:
        return
    _require()
    from .._compiled import sift_traces

    def plan_of(sort: bytes, example: bytes, *about: Any) -> units.Plan | None:
        if len(job.plans) > _MOST_PLANS:
            job.plans.clear()
        plan: units.Plan | None = job.plans.get(sort)
        if plan is None and sort not in job.plans:
            plan = job.plans[sort] = units.plan_for(_unit(example), about[0], about[1], stage)
        return plan

    wanted = None if job.needs_histories else {x for x in traces if not offers.get(x)}
    sifted = sift_traces(
        wanted=wanted, partitions=job.partitions, offered=offered, plan_of=plan_of, **packed
    )
    for trace_id in sifted["taken"]:
        del traces[trace_id]
    units.add_up(sifted["plans"], totals)
    outbox.add_packed(Stage.INVOCATIONS, sifted["invocations"])
    outbox.add_packed(Stage.KEYS, sifted["keys"])
    outbox.add_packed(Stage.WRITES, sifted["writes"])
    note_writes(_records(sifted["examples"]), job.settings, totals)
    for record in _all_records(sifted):
        traces[record.trace_id].records.append(record)
    for seal in (Seal(**each) for each in sifted["seals"]):
        traces[seal.trace_id].seals.append(seal)
    for trace_id, parents in sifted["parents"].items():
        traces[trace_id].add_parents(parents)
    for trace_id, spans in sifted["labelled"].items():
        traces[trace_id].labelled += (Labelled(**each) for each in spans)


def sift_invocations(
    job: Job, parts: list[InvocationRows], totals: Totals, outbox: Outbox
) -> InvocationRows:
    if not (packed := _packed_in(parts)):
        return InvocationRows()
    from .._compiled import sift_invocations

    wanted = None if job.needs_histories else {key for part in parts for key in part.invocations}
    sifted = sift_invocations(wanted=wanted, partitions=job.partitions, **packed)
    outbox.add_packed(Stage.KEYS, sifted["keys"])
    outbox.add_packed(Stage.WRITES, sifted["writes"])
    totals.counted.operations += sifted["operations"]
    totals.completeness.seals += sifted["sealed"]
    totals.completeness.unsealed += sifted["without_id"]
    return InvocationRows({key: _invocation(x) for key, x in sifted["invocations"].items()})


def _invocation(fields: dict[str, Any]) -> Invocation:
    fields["members"] = [Member(*each) for each in fields["members"]]
    fields["requests"] = [Member(*each) for each in fields["requests"]]
    fields["seals"] = [Seal(**each) for each in fields["seals"]]
    fields["records"] = _records(fields["records"])
    return Invocation(**fields)


def sift_units(job: Job, stage: Stage, context: Context, parts: list[WriteRows]) -> int:
    """Put in place of the units among `parts` the rows of those that meet something.

    Returns how many writes the others are.
    """
    by_hash, by_delivery = (
        [part.packed.pop(name) for part in parts if name in part.packed]
        for name in ("units", "delivered_units")
    )
    if not by_hash and not by_delivery:
        return 0
    _require()
    from .._compiled import sift_units

    packed = _packed_in(parts)
    wanted = {each for part in parts for each in part.hashes()}
    sifted = sift_units(
        wanted=None if stage == Stage.WRITES and needs_every_write(context) else wanted,
        deliveries={(x.delivery_id, x.delivery) for part in parts for x in part.by_delivery},
        units=by_hash,
        delivered_units=by_delivery,
        hashed=packed["by_key" if stage == Stage.KEYS else "by_identity"],
        by_delivery=packed["by_delivery"],
    )
    traces = TraceStage(job, context)

    def rows_of(unit: bytes, place: str) -> WriteRows:
        """Its plan has counted it already."""
        rows: WriteRows = dict(_unit(unit).rows(traces, Totals())[0].rows())[
            Partition(stage, place)
        ]
        return rows

    parts += (replace(rows_of(unit, x), by_delivery=[]) for x, unit in sifted["by_hash"])
    parts += (WriteRows(by_delivery=rows_of(u, x).by_delivery) for x, u in sifted["by_delivery"])
    return sifted["writes"]


def _unit(packed: bytes) -> units.Unit:
    from .._compiled import open_unit

    bodies, parents, seals, layers = open_unit(packed)
    part = Trace(parents=dict(parents), seals=[Seal(**each) for each in seals])
    for body, labels in bodies:
        if isinstance(body, bytes):
            part.records.append(decode_record(body))
        else:
            part.records.append(_layered(body) if "record" in body else Record(**body))
        part.records[-1].context = labels
    return units.Unit(part, Layers(*layers))


def sift_keys(parts: list[WriteRows]) -> list[Record]:
    if not (packed := _packed_in(parts)):
        return []
    from .._compiled import sift_keys

    wanted = {each for part in parts for each in part.by_key.hashes}
    return _records(sift_keys(wanted=wanted, **packed))


class SiftedWrites(NamedTuple):
    by_identity: list[Record]
    by_delivery: list[Record]
    finished: list[str]
    # How many were set aside. None of those identities has more than one effect.
    identities: int = 0
    writes: int = 0


class _Thinning:
    """For leaving out most attempts at an identity that was written very often."""

    def __init__(self, job: Job, parts: list[WriteRows]) -> None:
        self.most_listed = findings.longest_list()
        self.key_lifetime = min(job.settings.key_lifetime, FOR_EVER)
        self._job, self._parts = job, parts

    def in_python(self, identity_hash: str, name: str) -> list[Record] | None:
        """Its records that are not packed. None if every attempt at it is needed."""
        settings, invariants = self._job.settings, self._job.invariants
        if settings.per_trace or settings.window is not None:
            return None  # these divide its attempts among many findings
        if any(each.only_counts_repeats and each.operation == name for each in invariants):
            return None
        records: list[Record] = []
        for part in self._parts:
            if any(each.identity_hash == identity_hash for each in part.swallowed):
                return None
            hashed = zip(part.by_identity.hashes, part.by_identity.records, strict=True)
            records += (decode_record(x) for its_hash, x in hashed if its_hash == identity_hash)
            records += (x for x in part.always_checked if x.identity_hash == identity_hash)
        records = in_order(each for each in records if each.name == name)
        if any(x.layer or x.request or x.sends or x.per_invocation for x in records):
            return None
        return records


def sift_writes(job: Job, parts: list[WriteRows], wanted_names: Set[str]) -> SiftedWrites:
    if not (packed := _packed_in(parts)):
        return SiftedWrites([], [], [])
    from .._compiled import sift_writes

    wanted: set[str] = set()
    for part in parts:
        wanted.update(part.by_identity.hashes)
        wanted.update(record.identity_hash for record in (*part.always_checked, *part.swallowed))
    deliveries = {(x.delivery_id, x.delivery) for part in parts for x in part.by_delivery}
    sifted = sift_writes(
        wanted=wanted,
        wanted_names=wanted_names,
        deliveries=deliveries,
        thinning=_Thinning(job, parts),
        **packed,
    )
    by_identity = _records(sifted["by_identity"])
    for place, left_out in sifted["left_out"]:
        by_identity[place].times += left_out
    return SiftedWrites(
        by_identity=by_identity,
        by_delivery=_records(sifted["by_delivery"]),
        finished=sifted["finished"],
        identities=sifted["identities"],
        writes=sifted["writes"],
    )


def _packed_in(
    parts: Iterable[TraceRows | InvocationRows | WriteRows],
) -> dict[str, list[bytes]]:
    packed = defaultdict(list)
    for part in parts:
        for name, rows in part.packed.items():
            packed[name].append(rows)
    if packed:
        _require()
    return packed


def _all_records(handed: "_Traces") -> list[Record]:
    return [*_records(handed["records"]), *map(_layered, handed["layered"])]


def _layered(fields: dict[str, Any]) -> Record:
    record = Record(**fields["record"], **fields["more"])
    if request := fields["request"]:
        server = contract.server_of(request.pop("host"), request.pop("port"))
        record.request = RequestFacts(name=record.name, server=server, **request)
    return record


def _records(handed: list[dict[str, Any]]) -> list[Record]:
    return [Record(**fields) for fields in handed]
