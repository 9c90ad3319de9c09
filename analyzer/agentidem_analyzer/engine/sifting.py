"""The compiled module in the later stages, where it *sifts* its packed rows.

It counts the groups about which there is plainly nothing to say, and hands the rest to Python as
ordinary rows. A group that Python has any row of is always handed over.
"""

from collections import defaultdict
from collections.abc import Iterable, Set
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from ..checks import findings
from ..checks.invocation import Invocation, Member
from ..checks.totals import Context, Totals
from ..checks.trust import FOR_EVER
from ..checks.write import needs_every_write, note_writes
from ..dialects import contract
from ..dialects.context import Labelled
from ..dialects.folding import Layers
from ..model.records import Record, RequestFacts, Seal
from ..model.resends import in_order
from . import forms, units
from .compiled import require
from .job import Job
from .rows import (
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
    pass

_MOST_PLANS = 10_000


def unpack(
    traces: dict[str, list[bytes]], invocations: dict[str, list[bytes]], outbox: Outbox
) -> None:
    """As Python's own rows, for a caller that keeps every group."""
    from .._compiled import sift_invocations, sift_traces

    handed = sift_traces(wanted=None, partitions=1, plan_of=None, **traces)
    for record in map(_record_of, handed["records"]):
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
    """Add to `traces` their packed rows, and any other trace that is not plain."""
    if not (packed := _packed_in(parts)):
        return
    from .._compiled import sift_traces

    def plan_of(sort: bytes, example: bytes, *about: Any) -> units.Plan | None:
        if len(job.plans) > _MOST_PLANS:
            job.plans.clear()
        plan: units.Plan | None = job.plans.get(sort)
        if plan is None and sort not in job.plans:
            plan = job.plans[sort] = units.plan_for(_unit(example), about[0], about[1], stage)
        return plan

    wanted = None if job.needs_histories else set(traces)
    sifted = sift_traces(wanted=wanted, partitions=job.partitions, plan_of=plan_of, **packed)
    units.add_up(sifted["plans"], totals)
    outbox.add_packed(Stage.INVOCATIONS, sifted["invocations"])
    outbox.add_packed(Stage.KEYS, sifted["keys"])
    outbox.add_packed(Stage.WRITES, sifted["writes"])
    note_writes(_records(sifted["examples"]), job.settings, totals)
    for record in map(_record_of, sifted["records"]):
        traces[record.trace_id].records.append(record)
    for record in map(_record_of, sifted["client_spans"]):
        traces[record.trace_id].client_spans.append(record)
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
    require()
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
        part.records.append(_record_of(body))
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
        require()
    return packed


def _record_of(body: Any) -> Record:
    if isinstance(body, dict):
        return layered_record(body) if "record" in body else Record(**body)
    return decode_record(body) if isinstance(body, bytes) else forms.record_of(*body)


def layered_record(fields: dict[str, Any]) -> Record:
    record = Record(**fields["record"], **fields["more"])
    if request := fields["request"]:
        server = contract.server_of(request.pop("host"), request.pop("port"))
        record.request = RequestFacts(name=record.name, server=server, **request)
    return record


def _records(handed: list[dict[str, Any]]) -> list[Record]:
    return [Record(**fields) for fields in handed]
