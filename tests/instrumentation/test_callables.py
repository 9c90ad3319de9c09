"""`@write` over callables other than plain functions."""

import copy
import functools
import inspect
import pickle

import pytest

from agentidem_analyzer import analyze
from agentidem_analyzer import test_agent as run_suite
from agentidem_otel import write
from support import codes, retry, script


class Client:
    def __init__(self):
        self.sent = []

    def send(self, to, text="hi"):
        self.sent.append((to, text))

    def __call__(self, to):
        self.send(to)

    async def send_async(self, to, text="hi"):
        self.send(to, text)


def test_a_cache_keeps_its_attributes_and_a_hit_is_no_write(spans, world):
    @write
    @functools.lru_cache(maxsize=7)
    def create(name):
        return world.make(name)

    assert (create("a"), create("a"), create.cache_info().maxsize) == ("effect_1", "effect_1", 7)
    assert (world.effects, analyze(spans()).safety) == (["a"], "safe")
    create.cache_clear()
    create("a")
    assert (world.effects, analyze(spans()).safety) == (["a", "a"], "unsafe")


def test_a_cache_is_no_guard_against_a_lost_reply(world):
    create = write(functools.cache(lambda name: world.make(name)))

    def reset():
        world.reset()
        create.cache_clear()

    report = run_suite(lambda: retry(create, "a"), reset=reset, scenarios="lost_acknowledgement")
    assert (report.safety, world.effects) == ("unsafe", ["a", "a"])


def test_a_celery_task_records_where_it_runs():
    pytest.importorskip("celery")
    out = script("""
        from celery import Celery, shared_task
        from opentelemetry import trace
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
        from agentidem_otel import write

        class Show(SpanProcessor):
            def on_end(self, span):
                names = ["agentidem.operation.identity", "agentidem.operation.status"]
                print(span.name, *map(span.attributes.get, names))

        trace.set_tracer_provider(TracerProvider())
        trace.get_tracer_provider().add_span_processor(Show())
        mark, tries = write(identity=lambda payment: payment), []

        @mark
        @shared_task
        def shared(payment): ...

        app = Celery(broker="memory://")
        app.conf.task_always_eager = True

        @mark
        @app.task(bind=True, autoretry_for=[TimeoutError])
        def refund(task, payment):
            tries.append(task.request.retries)
            if len(tries) == 1:
                raise TimeoutError
            return payment

        assert refund.delay("p1").get() == "p1"
        assert refund("p2") == refund.s("p2").apply().get() == "p2"
        shared.delay("p3")
    """)
    assert out.splitlines() == [
        "refund p1 UNKNOWN",
        "refund p1 SUCCESS",
        "refund p2 SUCCESS",
        "refund p2 SUCCESS",
        "shared p3 SUCCESS",
    ]


class Logged:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, to):
        return self.__wrapped__(to)


@write
@Logged
def notify(to): ...


def test_an_object_keeps_its_attributes(spans):
    client = Client()
    send = write(client)
    send("a")
    send.send("b")
    assert (send.sent, len(spans())) == ([("a", "hi"), ("b", "hi")], 1)
    send.sent = []
    assert client.sent == []
    assert list(inspect.signature(send).parameters) == ["to"]
    assert copy.deepcopy(send) is send
    assert pickle.loads(pickle.dumps(notify)) is notify


async def test_in_a_class_body_each_binds_as_it_would_unmarked(spans):
    client = Client()

    class Shop(Client):
        bound = write(client.send)
        bound_async = write(client.send_async)
        fixed = write(functools.partial(client.send, "fixed"))
        instance = write(client)
        greet = write(functools.partialmethod(Client.send, "ann"))
        greet_bob = write(functools.partialmethod(Client.send, "bob"))
        greet_async = write(functools.partialmethod(Client.send_async, text="yo"))
        of_class = write(functools.partialmethod(classmethod(lambda cls, x: (cls, x)), 1))

        @write
        @functools.cache  # noqa: B019
        def cached(self, to):
            self.send(to)

    shop = Shop()
    shop.bound("a")
    await shop.bound_async("b")
    shop.fixed("x")
    shop.instance("c")
    assert client.sent == [("a", "hi"), ("b", "hi"), ("fixed", "x"), ("c", "hi")]
    shop.greet()
    shop.greet_bob("hi")
    await shop.greet_async("cy")
    shop.cached("di")
    assert shop.sent == [("ann", "hi"), ("bob", "hi"), ("cy", "yo"), ("di", "hi")]
    assert shop.of_class() == (Shop, 1)
    assert all(map(inspect.iscoroutinefunction, (shop.bound_async, shop.greet_async)))
    assert (len(spans()), codes(analyze(spans()))) == (9, [])


def test_what_a_partial_fixes_is_part_of_the_default_identity(spans):
    def send(outbox, to):
        outbox.append(to)

    outbox = []
    for to in "abb":
        write(functools.partial(send, outbox, to))()
    [finding] = analyze(spans()).findings
    assert (finding.code, finding.effects.least) == ("duplicate_write", 2)
