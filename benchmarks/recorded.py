"""The spans of a real delivery to `examples/no_edit`, multiplied, with a known answer.

Each copy has ids, hashes and times of its own. One in a hundred is an earlier event delivered
again, which refunds its charge a second time. `tests/integration/record_for_benchmarks.py` makes
the recordings.
"""

import json
import random
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from agentidem_otel import attributes as attr

from .generate import RECENT_WRITES, REDELIVERY_RATE, Truth
from .otlp_text import digest

FOLDER = Path(__file__).with_name("recordings")
EVENT, CHARGE = "evt_1q0000000000000000", "ch_3q0000000000000000"
SET_UPS = ("hooks", "openinference", "everything")

_SEQUENCE = re.compile(rf'(?<="{re.escape(attr.LEDGER_SEQUENCE)}","value":{{"intValue":")\d+')
_TIME = re.compile(r'(?<=UnixNano":")\d+')
_NANOSECONDS_APART = 20_000_000


class Recorded:
    def __init__(self, set_up: str, seed: int) -> None:
        self.truth = Truth()
        self._rng = random.Random(seed)
        self._text = (FOLDER / f"{set_up}.jsonl").read_text("utf-8")
        spans = [json.loads(line) for line in self._text.splitlines()]
        pairs = [(x["key"], *x["value"].values()) for span in spans for x in span["attributes"]]

        def values_of(*names: str) -> list[str]:
            return sorted({value for key, value in pairs if key in names})

        ids = sorted({span[name] for span in spans for name in ("traceId", "spanId")})
        self._ids = ids + values_of(attr.INVOCATION_ID)
        self._texts = values_of(attr.KEY, attr.EFFECT_ID)
        self._identities = values_of(attr.IDENTITY_HASH, attr.LOOSE_HASH)
        # The longest first, as one may begin with another.
        varying = [*self._ids, *self._texts, *map(digest, self._texts), *self._identities]
        words = sorted([*varying, EVENT, CHARGE], key=len, reverse=True)
        self._varying = re.compile("|".join(f"(?<!\\w){re.escape(x)}(?!\\w)" for x in words))
        self._sequences = len(_SEQUENCE.findall(self._text))

    def spans(self, at_least: int) -> Iterator[str]:
        form, slots = self._form()
        earlier: deque[str] = deque(maxlen=RECENT_WRITES)
        while self.truth.spans < at_least:
            if earlier and self._rng.random() < REDELIVERY_RATE:
                earlier.rotate(self._rng.randrange(len(earlier)))
                work = earlier.pop()
                self.truth.duplicates += 1
            else:
                earlier.append(work := self._hex(16))
            new, number = self._values_for(work), self.truth.traces
            values = (new[x] if isinstance(x, str) else x[0] + number * x[1] for x in slots)
            spans = form.format(*values).splitlines()
            self.truth.spans += len(spans)
            self.truth.traces += 1
            self.truth.operations += 1
            yield from spans

    def _form(self) -> tuple[str, list[str | tuple[int, int]]]:
        """The recording with a slot for each value: its text, or a number and how it grows."""
        slots: list[str | tuple[int, int]] = []
        growth = {_TIME: _NANOSECONDS_APART, _SEQUENCE: self._sequences}
        found = (x for each in (self._varying, *growth) for x in each.finditer(self._text))
        pieces, at = [], 0
        for each in sorted(found, key=re.Match.start):
            slots.append((int(each[0]), growth[each.re]) if each.re in growth else each[0])
            pieces.append(self._text[at : each.start()])
            at = each.end()
        pieces.append(self._text[at:])
        return "{}".join(x.replace("{", "{{").replace("}", "}}") for x in pieces), slots

    def _values_for(self, work: str) -> dict[str, str]:
        new = {EVENT: f"evt_1q{work}", CHARGE: f"ch_3q{work}"}
        new |= {each: self._hex(len(each)) for each in self._ids}
        new |= {each: digest(each + work) for each in self._identities}
        new[digest(CHARGE)] = digest(new[CHARGE])  # a rule works this one out from the arguments
        for text in self._texts:
            new[text] = f"{text[:3]}{self._hex(24)}"
            new[digest(text)] = digest(new[text])
        return new

    def _hex(self, digits: int) -> str:
        return f"{self._rng.getrandbits(4 * digits):0{digits}x}"
