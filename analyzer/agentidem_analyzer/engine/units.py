"""Folding by example, with which the compiled module sets aside requests and tool calls.

An app makes the same few calls over and over, with other ids. The module divides a trace into
*units*, the records that folding could join, and gives each a *sort*: all of it but the values of
its ids, hashes, texts and times. Units of one sort fold alike. So Python folds one, and its `Plan`
says what that counted, and under which of its hashes it sent rows. The module sends every other
there unfolded. Only one that meets something there comes back to be folded.

So the rules of folding have no copy in Rust. A rule that compares more of those values than
whether they are equal must be named in `_goes_by_its_sort`.
"""

import pickle
from collections.abc import Iterable, Mapping
from itertools import permutations
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct, msgpack

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.rules import ToolRule
from agentidem_otel.contract.canonical import digest

from ..checks.anomalies.rewording import may_be_reworded
from ..checks.totals import Counted, Totals
from ..dialects import client_sends, client_spans, tools
from ..dialects.ancestry import Ancestry
from ..dialects.folding import Layers
from ..dialects.services import Services
from ..dialects.survey import fields_of
from ..model.records import Record, RequestFacts
from ..model.resends import in_order
from .rows import ONE_FOR_EACH_GROUP, Outbox, Stage, Trace, decode_record
from .traces import TraceStage

_encode = msgpack.Encoder().encode


class _Fields:
    """Those of a record or of its request, as a sort has them. A new one is a part of it."""

    def __init__(self, of: type[Struct], *, varying: str, left_out: str) -> None:
        others = {*varying.split(), *left_out.split()}
        self._fixed = attrgetter(*(name for name in of.__struct_fields__ if name not in others))
        self._varying = attrgetter(*varying.split())

    def of(self, given: Struct) -> tuple[object, ...]:
        return self._fixed(given), [each and True for each in self._varying(given)]


# Of a varying field, a sort has only whether it is there. The module compares some of those that
# are left out, and folding never looks at the rest.
_OF_A_RECORD = _Fields(
    Record,
    varying="invocation_id delivery_id identity identity_hash loose_hash exact_hash key key_hash "
    "key_sent_in effect_id effect_hash arguments result",
    left_out="trace_id span_id parent_id start end index ledger_id sequence process context "
    "request",
)
_OF_A_REQUEST = _Fields(
    RequestFacts,
    varying="path address reply_figures call_hash upsert_ids recipient_hashes",
    left_out="index",
)
_BY_A_RULE = (attr.IDENTITY_HASH, attr.LOOSE_HASH, attr.KEY_HASH)
_NO_HASHES = ("",) * len(_BY_A_RULE)


def sort_of(record: Record, *more: object) -> bytes:
    """For a record that has been described. `Record::sort` in Rust must keep at least as much."""
    facts = record.request and _OF_A_REQUEST.of(record.request)
    return _encode((_OF_A_RECORD.of(record), facts, more))


def described_call(rule: ToolRule | None, arguments: Any, result: Any) -> tuple[object, list[str]]:
    """What a rule adds to the sort of a tool's span, and the hashes that it gives."""
    if rule is None or rule.kind != "write":
        return None, []
    described = tools.described_by(rule, arguments, result)
    made = described.get(attr.EFFECT_ID)
    hashes = [*map(described.get, _BY_A_RULE, _NO_HASHES), digest(made) if made else ""]
    is_hidden = made and attr.is_scrubbed(made)
    return (list(described), is_hidden, fields_of(rule, arguments, result)), hashes


def piece_of(record: Record, services: Services, rules: Mapping[str, ToolRule]) -> tuple[Any, ...]:
    """A request or a layer that Python has read, as `compiled/src/layer_rows.rs` takes it."""
    encoded, facts = _encode(record), record.request
    if not record.kind:
        more, hashes = described_call(rules.get(record.name), *tools.data_of(record))
        sort = sort_of(record, more)
    else:
        hashes = [record.identity_hash, record.key_hash, record.effect_hash]
        hashes += record.loose_hash, record.exact_hash
        hashes += (*facts.recipient_hashes, facts.address) if facts else ()
        if facts and not record.foreign:
            services.describe([record])
        sort = sort_of(record)
    matters_alone = record.layer != client_spans.LAYER or client_sends.could_matter([record])
    return (
        (record.trace_id, record.span_id, record.parent_id),
        (record.start, record.end, record.index or 0, record.pending),
        ((3 if facts else 1) + record.foreign, matters_alone),  # as `Part` in Rust has them
        sort,
        hashes,
        (record.ledger_id, record.delivery_id, record.invocation_id),
        encoded,
    )


class Unit(NamedTuple):
    part: Trace
    # Those of its whole trace.
    layers: Layers

    def rows(self, stage: TraceStage, totals: Totals) -> tuple[Outbox, list[Record]]:
        """Its rows, each group apart; and its attempts."""
        outbox = Outbox(ONE_FOR_EACH_GROUP)
        return outbox, stage.pass_on(self.part, totals, outbox, self.layers)


class Plan(NamedTuple):
    """What the traces stage makes of each unit of a sort."""

    # The places, among the unit's hashes, of those that it has rows for in the keys stage.
    keys: list[int]
    # The same for the writes stage, each with how many writes it counts there.
    writes: list[tuple[int, int]]
    # The places of the records under whose delivery ids it has rows, each with the name of every
    # write there, and the place of its identity.
    deliveries: list[tuple[int, list[tuple[str, int]]]]
    # Those of the tool spans that are members of their trace, and whether each is an operation.
    members: list[tuple[int, bool]]
    counted: Counted
    # The rest of its totals, which are the same for one unit as for many. Pickled.
    notes: bytes


def plan_for(
    example: Unit, hashes: list[str], deliveries: list[tuple[str, str]], stage: TraceStage
) -> Plan | None:
    """None if the traces that have such a unit must be folded whole.

    `hashes` are those of its records, and `deliveries` has the ids of each one's delivery and
    invocation.
    """
    records, totals = example.part.records, Totals()
    if not _goes_by_its_sort(example.part, stage.context.tools.rules):
        return None
    outbox, attempts = example.rows(stage, totals)
    if totals.findings or totals.replays or any(map(may_be_reworded, attempts)):
        return None
    counted, totals.counted = totals.counted, Counted()
    plan = Plan([], [], [], [], counted, pickle.dumps(totals))
    delivered = [(given, each or records[0].trace_id) for given, each in deliveries]
    spans = [(each.span_id, each.start) for each in records]
    try:
        for (its_stage, place), rows in outbox.rows():
            if its_stage == Stage.INVOCATIONS:
                [invocation] = rows.invocations.values()
                if invocation.records or invocation.invocation_id or invocation.run_id:
                    return None
                members = ((spans.index((x.span_id, x.start)), x) for x in invocation.members)
                plan.members.extend((number, x.is_operation) for number, x in members)
                continue
            most = max(len(each.hashes) for each in rows.hashed)
            if rows.always_checked or most > 1:
                return None
            if its_stage == Stage.KEYS:
                plan.keys.append(hashes.index(str(place)))
            elif most:
                plan.writes.append((hashes.index(str(place)), len(rows.by_identity.hashes)))
            if rows.by_delivery:
                [delivery] = {(x.delivery_id, x.delivery) for x in rows.by_delivery}
                writes = [decode_record(each.record) for each in rows.by_delivery]
                calls = [(each.name, hashes.index(each.identity_hash)) for each in writes]
                plan.deliveries.append((delivered.index(delivery), calls))
    except ValueError:  # it has a row under something that no record had, or under two deliveries
        return None
    return plan


def _goes_by_its_sort(unit: Trace, rules: Mapping[str, ToolRule]) -> bool:
    """False if folding it may look into its texts, or at records of other units."""
    records = in_order(unit.records)
    if any(each.is_a_guess for each in records):
        return False
    of_clients = [each for each in records if each.layer == client_spans.LAYER]
    own_requests = [each for each in records if each.request and not each.foreign]
    sends = [x.request for x in client_sends.each_send(of_clients, own_requests) if x.request]
    if len({x.address for x in sends}) < len(sends) or any(x.resend_number for x in sends):
        return False
    calls = [each for each in records if not each.request]
    tool_spans, ancestry = [x for x in calls if x.foreign], Ancestry(calls, unit.parents)
    is_nested = any(next(ancestry.ancestors(each), None) for each in tool_spans)
    if len(tool_spans) > 1 and (is_nested or len({each.layer for each in tool_spans}) > 1):
        return False
    pairs = permutations(calls, 2)
    return not any(_compares_texts(call, ours, rules) for call, ours in pairs if not ours.foreign)


def _compares_texts(call: Record, ours: Record, rules: Mapping[str, ToolRule]) -> bool:
    """As `same_write` may, for a call and another that has a span of ours."""
    if call.result is not None and ours.effect_id and call.name != ours.name:
        return True
    if not call.foreign or (ours.identity is None and ours.arguments is None):
        return False
    tool = tools.under_rule(call, rules[call.name]) if call.name in rules else call
    has_texts = tool.identity is not None and ours.identity is not None
    return not has_texts or tool.identity_hash != ours.identity_hash


def add_up(followed: Iterable[tuple[Plan, int]], totals: Totals) -> None:
    """Each plan is beside how many units followed it."""
    notes = set()
    for plan, times in followed:
        notes.add(plan.notes)
        totals.counted.operations += times * plan.counted.operations
        totals.counted.model_calls += times * plan.counted.model_calls
    for each in notes:
        totals.merge(pickle.loads(each))
