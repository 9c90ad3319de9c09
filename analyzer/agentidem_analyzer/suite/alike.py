"""Which of a run's attempts are so like others that no fault need strike them.

Attempts from the same place with the same shape are one kind. Faults strike its first and its last,
a middle one in each of the surroundings that it is met in, and any that has an odd value. Whatever
is seen to differ only ever adds to those. After a fault, a renewal in Redis is struck only once.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from agentidem_otel import attributes as attr
from agentidem_otel.channels.stores import REDIS
from agentidem_otel.contract.shapes import leaves, shape_of

from ..dialects.requests import facts_of, is_at_a_store
from ..model.records import Record
from ..model.volatile import without_volatile
from .cases import begun_at_last_fault
from .trials import Trial

# A name, and which of the attempts with that name, from 1.
Aim = tuple[str | None, int | None]

# Where the place is not known, fewer than this may well be separate lines of code, and not a loop.
_LEAST_IN_A_LOOP = 10
# A field with few values is a choice, such as a type, on which the code may branch. It may have
# more if they recur.
_FEW_CHOICES, _MOST_CHOICES = 4, 12
# What tells one item from the next, as in u17@example.com. The rest of a text may be a choice.
_SERIAL = re.compile(r"[^\W_]*\d[^\W_]*")
# A form gives a number as text.
_NUMBER = re.compile(r"\['?(-?\d+(?:\.\d+)?)'?\]")
# Nothing tells apart the commits of an unbroken row from no known place, so more at each end count.
_FIRST_IN_A_ROW, _LAST_IN_A_ROW = 12, 4


def left_out_of(run: Trial) -> set[Aim]:
    """Among the attempts that a further fault could strike."""
    attempts = _Attempts(run)
    aims = dict(_aims(run))
    start = begun_at_last_fault(run.plan, run.verdict.attempts)
    kinds = _grouped((attempts.kinds[at], at) for at in aims if at >= start)
    left_out = {at for members in kinds for at in set(members) - attempts.sample_of(members)}
    if run.plan.faults:
        left_out.update(at for at in aims if at > start and attempts.is_a_renewal(at))
    return {aims[at] for at in left_out}


def _aims(run: Trial) -> Iterator[tuple[int, Aim]]:
    calls: Counter[str] = Counter()
    for position, attempt in enumerate(run.verdict.attempts):
        if attempt.request is None:
            calls[attempt.name] += 1
            yield position, (attempt.name, calls[attempt.name])
    for each in run.verdict.requests:
        yield each.position, (each.record.name, each.occurrence)


class _Attempts:
    """Those of one run, each known by its position."""

    def __init__(self, run: Trial) -> None:
        self._records = records = run.verdict.attempts
        spans = {each.span_id: each.attributes for each in run.record.spans}
        self._attributes = [spans[each.span_id] for each in records]
        self._is_a_function = run.record.relay is None
        self._requests = {each.position: each for each in run.verdict.requests}
        self._data = [{"in": _parsed(x.arguments), "out": _parsed(x.result)} for x in records]
        numbers: dict[Hashable, int] = {}
        self.kinds = [
            numbers.setdefault(_looks(*each), len(numbers))
            for each in zip(records, self._attributes, self._data, strict=True)
        ]
        self._inside: defaultdict[str, list[int]] = defaultdict(list)
        for record, kind in zip(records, self.kinds, strict=True):
            self._inside[record.parent_id].append(kind)

    def sample_of(self, members: list[int]) -> set[int]:
        """`members` are all of one kind."""
        first = members[0]
        is_placed = self._is_a_function and self._attributes[first].get(attr.STACK_IS_WHOLE)
        if not is_placed and len(members) < _LEAST_IN_A_LOOP:
            return set(members)
        sample = {first, members[-1]}
        if not is_placed and is_at_a_store(self._records[first]):
            row = [at for at in members if {*self._neighbours(at)} <= {self.kinds[at], None}]
            sample.update(row[:_FIRST_IN_A_ROW], row[-_LAST_IN_A_ROW:])
        for group in _grouped((self._surroundings(at), at) for at in members):
            if len(group) > 2 or sample.isdisjoint(group):
                sample.add(group[len(group) // 2])
        if len(sample) < 3:
            sample.add(members[len(members) // 2])
        for group in self._by_choice(members):
            if sample.isdisjoint(group):
                sample.add(group[len(group) // 2])
        return sample

    def is_a_renewal(self, at: int) -> bool:
        """A Redis command that follows itself, as a lock's renewal does while a fault delays the
        work. Only there does the name tell the command and its key.
        """
        record = self._records[at]
        is_at_redis = is_at_a_store(record) and facts_of(record).service == REDIS
        return is_at_redis and self.kinds[at] == self.kinds[at - 1]

    def _neighbours(self, at: int) -> tuple[int | None, int | None]:
        kinds = self.kinds
        return kinds[at - 1] if at else None, kinds[at + 1] if at + 1 < len(kinds) else None

    def _surroundings(self, at: int) -> Hashable:
        """What came just before, after and inside it; and all that decides which faults apply."""
        facts = None
        if request := self._requests.get(at):
            facts = (
                request.is_judged,
                request.follows_an_effect,
                request.precedes_a_write,
                request.is_like_an_earlier,
                request.leads_to_a_write,
                request.open_to,
            )
        return self._neighbours(at), tuple(self._inside[self._records[at].span_id]), facts

    def _by_choice(self, members: list[int]) -> Iterator[list[int]]:
        """Those that share a value of some field, where it has few; that lack its usual one; or
        that were given its least or greatest number, which are on each side of any threshold.
        """
        fields: defaultdict[Hashable, defaultdict[int, set[str]]] = defaultdict(
            lambda: defaultdict(set)
        )
        numbers: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
        for at in members:
            request = self._records[at].request
            for path, value in leaves({"path": request and request.path, **self._data[at]}):
                fields[path][at].add(text := without_volatile(f"[{value!r}]"))
                if path.startswith(".in"):
                    fields[path, _SERIAL][at].add(_SERIAL.sub("0", text))
                    if number := _NUMBER.fullmatch(text):
                        numbers[path].append((float(number[1]), at))
        for values in fields.values():
            groups = _grouped((frozenset(each), at) for at, each in values.items())
            usual = max(map(set, groups), key=len)
            if len(groups) <= min(_MOST_CHOICES, max(_FEW_CHOICES, len(members) // 2)):
                yield from groups if len(usual) > 1 else ()
            elif len(members) / 2 < len(usual) < len(members):
                yield [at for at in members if at not in usual]
        for given in numbers.values():
            for end, _ in (min(given), max(given)):
                yield [at for number, at in given if number == end]


def _looks(record: Record, attributes: Mapping[str, Any], data: object) -> Hashable:
    """Its place, its shape and its outcome."""
    request = record.request
    return (
        (record.invocation_id, record.delivery_id, record.kind, record.name),
        (attributes.get(attr.STACK), attr.CHILD in attributes),
        (attributes.get(attr.SHAPE), shape_of(data)),
        (bool(record.key_hash), _is_made_afresh(record.key), _is_made_afresh(record.identity)),
        (record.idempotent, record.harmless, record.transactional, record.wraps_writes),
        (
            record.status,
            record.observation,
            record.fault,
            record.replayed,
            bool(record.effect_hash),
        ),
        request and (request.kind, request.method, request.server, request.operation, request.rule),
        request and (request.key_place, request.can_be_resent, attributes.get(attr.SERVER_PORT)),
        request and (request.http_status, request.reply_form, request.calls_a_tool),
    )


def _is_made_afresh(text: str | None) -> bool:
    return text is not None and without_volatile(text) != text


def _parsed(text: str | None) -> object:
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError):  # it was cut short
        return text


def _grouped(keyed: Iterable[tuple[Hashable, int]]) -> list[list[int]]:
    groups = defaultdict(list)
    for key, position in keyed:
        groups[key].append(position)
    return list(groups.values())
