import asyncio
import inspect
import json

import pytest
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.trace import get_current_span

from agentidem_otel import annotate, invocation, read, write
from support import ours, script


def test_a_write_records_the_contract(spans):
    @write(
        identity=lambda payment_id: payment_id,
        idempotency_key=lambda payment_id: f"k-{payment_id}",
        effect_id=lambda made: made["id"],
    )
    def refund(payment_id: str, amount: int = 5) -> dict:
        return {"id": "re_1"}

    assert refund("p1") == {"id": "re_1"}
    assert list(inspect.signature(refund).parameters) == ["payment_id", "amount"]
    recorded = ours(spans()[0])
    assert (
        recorded.items()
        >= {
            "kind": "WRITE",
            "name": "refund",
            "status": "SUCCESS",
            "observation": "RECEIVED",
            "identity": "p1",
            "identity_hash": "f64551fcd6f07823cb87971cfb914464",
            "idempotency_key": "k-p1",
            "effect_id": "re_1",
            "code.file.path": __file__,
        }.items()
    )
    assert "arguments" not in recorded


async def test_coroutines_and_methods(spans):
    class Shop:
        @read
        async def stock(self, item):
            return 3

        @write
        @staticmethod
        def order(item):
            return item

    assert inspect.iscoroutinefunction(Shop.stock)
    assert (await Shop().stock("a"), Shop().order("a")) == (3, "a")
    assert [(s.name, ours(s)["kind"]) for s in spans()] == [
        ("Shop.stock", "READ"),
        ("Shop.order", "WRITE"),
    ]


async def test_a_coroutine_behind_a_plain_function_is_recorded_when_it_ends(spans):
    async def send():
        raise TimeoutError

    with pytest.raises(TimeoutError):
        await write(lambda: send())()
    assert ours(spans()[0])["status"] == "UNKNOWN"


async def test_a_cancelled_write_is_unknown(spans):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(write(asyncio.sleep)(10), 0.01)
    assert (ours(spans()[0])["status"], ours(spans()[0])["observation"]) == ("UNKNOWN", "LOST")


def test_generators_are_refused():
    def rows():
        yield 1

    async def async_rows():
        yield 1

    for function in (rows, async_rows):
        with pytest.raises(TypeError, match="generator"):
            write(function)


def test_with_no_sdk_the_function_simply_runs_and_nothing_heavy_loads():
    out = script("""
        import sys
        from agentidem_otel import annotate, configure, invocation, read, write
        with invocation("job"):
            print(write(lambda x: annotate(effect_id=1) or x + 1)(1))
        heavy = ("opentelemetry.sdk", "pydantic", "msgspec", "rich", "agentidem_analyzer")
        print([name for name in sys.modules if name.startswith(heavy)])
    """)
    assert out.split() == ["2", "[]"]


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
def test_a_broken_processor_never_breaks_the_call(use_provider, hook):
    provider = TracerProvider()
    use_provider(provider)
    provider.add_span_processor(type("Broken", (SpanProcessor,), {hook: lambda *a, **k: 1 / 0})())
    with invocation("job"):
        assert write(effect_id=lambda made: made["missing"])(lambda: {"id": 1})() == {"id": 1}


def test_annotate(spans):
    @write
    def charge(card):
        annotate(idempotency_key="k", effect_id=7, replayed=True, status="FAILED")
        return "declined"

    assert charge("visa") == "declined"
    expected = {"idempotency_key": "k", "effect_id": "7", "replayed": True, "status": "FAILED"}
    assert ours(spans()[0]).items() >= expected.items()


def test_capture_masks_secrets_and_stays_valid_json(spans, monkeypatch):
    monkeypatch.setenv("AGENTIDEM_CAPTURE", "true")
    write(lambda order, body, headers: object())("o1", "x" * 99_999, {"Authorization": "s3cret"})
    assert json.loads(ours(spans()[0])["arguments"]) == {
        "order": "o1",
        "body": "[too large]",
        "headers": {"Authorization": "[masked]"},
    }
    assert ours(spans()[0])["result"] == '"<object>"'


def test_core_attributes_survive_eviction(use_provider):
    exporter = use_provider(TracerProvider(span_limits=SpanLimits(max_span_attributes=20)))
    write(lambda x: get_current_span().set_attributes({f"a{n}": n for n in range(50)}))(1)
    assert {"kind", "identity_hash", "status"} <= ours(exporter.get_finished_spans()[0]).keys()


async def test_an_invocation_is_sealed_and_a_nested_one_joins_it(spans):
    @invocation("job", delivery_id=lambda message: message)
    async def handle(message):
        read(lambda: 1)()
        with invocation("inner"):
            write(lambda: 2)()

    await handle("m1")
    *operations, root = map(ours, spans())
    assert [each["index"] for each in operations] == [0, 1]
    assert {each["invocation.id"] for each in operations} == {root["invocation.id"]}
    assert (root["invocation.operation_count"], root["invocation.unsettled_count"]) == (2, 0)
    assert root["invocation.delivery_id"] == "m1"
