"""Generate seeded, Collector-style OTLP JSON lines with a known answer.

Prints the truth as JSON. Planted in the output:

* duplicates: a second successful write with an earlier (name, identity), in
  another trace and usually far away in the file;
* re-exports: an earlier span repeated byte for byte (not a duplicate);
* retries: a failed write followed by a successful one (not a duplicate);
* decoys: an earlier identity under a different name (not a duplicate).

Every duplicated (name, identity) has exactly two distinct successful spans.
Each trace is one sealed invocation, and the ledger has no gaps.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

BATCH_SIZE = 512
POOL_SIZE = 20_000
DUPLICATE_RATE = 0.01
RETRY_RATE = 0.02
DECOY_RATE = 0.005
REEXPORT_RATE = 0.005
OPERATION_SHARE = {"dense": 1.0, "mixed": 0.1}
LLM_SHARE = 0.2  # of the spans that are not operations
WRITES = ("refund", "charge", "create_order", "send_email", "provision_vm")
READS = ("get_payment", "get_order", "lookup_customer", "search_docs")
WORDS = [
    "the",
    "customer",
    "asked",
    "for",
    "a",
    "refund",
    "of",
    "order",
    "payment",
    "was",
    "charged",
    "twice",
    "please",
    "check",
    "status",
    "and",
    "call",
    "tool",
    "with",
    "amount",
    "if",
    "policy",
    "allows",
    "otherwise",
    "escalate",
    "to",
    "support",
    '"urgent"',
    "café",
    "invoice",
    "shipping",
    "address",
    "account",
    "summary\n",
]


def text(key: str, value: str) -> str:
    """Render a string attribute; the value must need no JSON escaping."""
    return f'{{"key":"{key}","value":{{"stringValue":"{value}"}}}}'


def integer(key: str, value: int) -> str:
    """Render an integer attribute, quoted as OTLP JSON requires."""
    return f'{{"key":"{key}","value":{{"intValue":"{value}"}}}}'


@dataclass
class Truth:
    """Counts exclude re-exported copies, except `spans` and `reexported_*`."""

    spans: int = 0
    traces: int = 0
    operations: int = 0
    successful_writes: int = 0
    duplicates: int = 0
    retries: int = 0
    decoys: int = 0
    reexported_spans: int = 0
    reexported_successful_writes: int = 0


class Generator:
    """A stream of rendered spans that keeps count of what it plants."""

    def __init__(self, mix: str, seed: int) -> None:
        self.truth = Truth()
        self._rng = random.Random(seed)
        self._operation_share = OPERATION_SHARE[mix]
        self._clock = 1_790_000_000_000_000_000
        self._trace_id = self._root_id = ""
        self._sequence = self._identities = self._ledger = 0
        self._writes: list[tuple[str, str]] = []
        self._exported: list[tuple[str, bool]] = []
        self._prompts = [self._prompt() for _ in range(2_000)]

    def spans(self, at_least: int) -> Iterator[str]:
        """Yield whole traces until there are enough spans."""
        while self.truth.spans < at_least:
            for span, is_successful_write in self._trace():
                self.truth.spans += 1
                yield span
                self._remember(span, is_successful_write)
                if self._rng.random() < REEXPORT_RATE:
                    copy, was_successful_write = self._rng.choice(self._exported)
                    self.truth.spans += 1
                    self.truth.reexported_spans += 1
                    self.truth.reexported_successful_writes += was_successful_write
                    yield copy

    def _remember(self, span: str, is_successful_write: bool) -> None:
        if len(self._exported) < POOL_SIZE:
            self._exported.append((span, is_successful_write))
        else:
            self._exported[self._rng.randrange(POOL_SIZE)] = (span, is_successful_write)

    def _trace(self) -> Iterator[tuple[str, bool]]:
        rng = self._rng
        self.truth.traces += 1
        self._trace_id = f"{rng.getrandbits(128):032x}"
        self._root_id = f"{rng.getrandbits(64):016x}"
        self._sequence = 0
        written: list[tuple[str, str]] = []
        for _ in range(rng.randint(4, 36)):
            if rng.random() >= self._operation_share:
                yield self._other(), False
            elif rng.random() < 0.5:
                yield self._operation("READ", rng.choice(READS), self._identity()), False
            else:
                yield from self._write(written)
        self._writes.extend(written)
        seal = [
            text("agentidem.invocation.id", self._root_id),
            integer("agentidem.invocation.operation_count", self._sequence),
            integer("agentidem.invocation.unsettled_count", 0),
        ]
        yield self._span("support_agent", 1, seal, failed=False, root=True), False

    def _write(self, written: list[tuple[str, str]]) -> Iterator[tuple[str, bool]]:
        roll = self._rng.random()
        if self._writes and roll < DUPLICATE_RATE:
            name, identity = self._take_earlier_write()
            self.truth.duplicates += 1
        elif self._writes and roll < DUPLICATE_RATE + DECOY_RATE:
            name, identity = "notify_ledger", self._take_earlier_write()[1]
            self.truth.decoys += 1
        else:
            name, identity = self._rng.choice(WRITES), self._identity()
            if roll > 1 - RETRY_RATE:
                yield self._operation("WRITE", name, identity, "FAILED"), False
                self.truth.retries += 1
            written.append((name, identity))
        self.truth.successful_writes += 1
        yield self._operation("WRITE", name, identity), True

    def _take_earlier_write(self) -> tuple[str, str]:
        writes = self._writes
        index = self._rng.randrange(len(writes))
        writes[index], writes[-1] = writes[-1], writes[index]
        return writes.pop()

    def _identity(self) -> str:
        self._identities += 1
        return f"pay_{self._rng.getrandbits(32):08x}{self._identities:09d}"

    def _prompt(self) -> str:
        words = " ".join(self._rng.choices(WORDS, k=self._rng.randint(160, 310)))
        return json.dumps(words, ensure_ascii=False)[1:-1]

    def _operation(self, kind: str, name: str, identity: str, status: str = "SUCCESS") -> str:
        self.truth.operations += 1
        failed = status == "FAILED"
        attributes = [
            text("agentidem.operation.kind", kind),
            text("agentidem.operation.name", name),
            text("agentidem.operation.status", status),
            text("agentidem.operation.observation", "FAILED" if failed else "RECEIVED"),
            integer("agentidem.operation.index", self._sequence),
            text("agentidem.invocation.id", self._root_id),
            text("code.function.name", f"shop.tools.{name}"),
        ]
        self._sequence += 1
        if kind == "WRITE":
            digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
            attributes += [
                text("agentidem.operation.identity", identity),
                text("agentidem.operation.identity_hash", digest),
                text("agentidem.ledger.id", "5d1c0e7a9b3f4c28"),
                integer("agentidem.ledger.sequence", self._ledger),
            ]
            self._ledger += 1
        return self._span(name, 1, attributes, failed)

    def _other(self) -> str:
        rng = self._rng
        roll = rng.random()
        if roll < LLM_SHARE:
            name = "chat model-large"
            attributes = [
                text("gen_ai.operation.name", "chat"),
                text("gen_ai.request.model", "model-large"),
                '{"key":"gen_ai.request.temperature","value":{"doubleValue":0.2}}',
                text("gen_ai.input.messages", rng.choice(self._prompts)),
                integer("gen_ai.usage.input_tokens", rng.randrange(4_000)),
                integer("gen_ai.usage.output_tokens", rng.randrange(800)),
                '{"key":"gen_ai.response.finish_reasons",'
                '"value":{"arrayValue":{"values":[{"stringValue":"stop"}]}}}',
            ]
        elif roll < 0.6:
            name = "GET"
            attributes = [
                text("http.request.method", "GET"),
                text("url.full", f"https://api.example.com/v1/orders/{rng.getrandbits(32)}"),
                text("server.address", "api.example.com"),
                integer("server.port", 443),
                integer("http.response.status_code", 200),
            ]
        else:
            name = "SELECT orders"
            attributes = [
                text("db.system.name", "postgresql"),
                text("db.namespace", "shop"),
                text("db.query.text", "SELECT id, status, total FROM orders WHERE id = $1"),
                integer("db.response.returned_rows", rng.randrange(50)),
            ]
        return self._span(name, 3, attributes, failed=False)

    def _span(
        self, name: str, kind: int, attributes: list[str], failed: bool, root: bool = False
    ) -> str:
        rng = self._rng
        self._clock += rng.getrandbits(22)
        status = '{"message":"declined","code":2}' if failed else "{}"
        span_id = self._root_id if root else f"{rng.getrandbits(64):016x}"
        parent_id = "" if root else self._root_id
        return (
            f'{{"traceId":"{self._trace_id}","spanId":"{span_id}",'
            f'"parentSpanId":"{parent_id}","flags":256,"name":"{name}","kind":{kind},'
            f'"startTimeUnixNano":"{self._clock}",'
            f'"endTimeUnixNano":"{self._clock + rng.getrandbits(26)}",'
            f'"attributes":[{",".join(attributes)}],"status":{status}}}'
        )


def render_batch(spans: list[str]) -> str:
    """Wrap spans in one export request, as one line."""
    resource = [
        text("service.name", "support-agent"),
        text("telemetry.sdk.language", "python"),
        text("deployment.environment.name", "production"),
    ]
    return (
        f'{{"resourceSpans":[{{"resource":{{"attributes":[{",".join(resource)}]}},'
        '"scopeSpans":[{"scope":{"name":"support-agent","version":"1.0.0"},'
        f'"spans":[{",".join(spans)}]}}]}}]}}\n'
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate OTLP JSON lines with a known answer.")
    parser.add_argument("--spans", type=int, required=True, help="at least this many")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--mix", choices=sorted(OPERATION_SHARE), default="dense")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    generator = Generator(args.mix, args.seed)
    spans = generator.spans(args.spans)
    with args.out.open("w", encoding="utf-8", newline="\n") as out:
        while batch := list(islice(spans, BATCH_SIZE)):
            out.write(render_batch(batch))
    print(json.dumps(asdict(generator.truth)))


if __name__ == "__main__":
    main()
