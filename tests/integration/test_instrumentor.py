"""Real servers and workers under the real `opentelemetry-instrument`, with a journal."""

import json
import os
import shutil
import subprocess
import textwrap
import threading
from collections import Counter
from pathlib import Path

import httpx
import pytest
from celery import Celery

from agentidem_analyzer import analyze
from agentidem_otel import attributes as attr
from integration import redis_server, servers, unedited
from loopback import DROP, Answer
from support import codes

UVICORN = "uvicorn --fd {fd}"
GUNICORN = "gunicorn --bind fd://{fd} --no-control-socket"
ANY = ["", "thread", "pool", "queue"]
OF_FASTAPI = [*ANY, "stream", "background", "task", "inbox"]
# By the framework: its server, the instrumentor that contrib has for it, and how it can work.
APPS = {
    "fastapi": (f"{UVICORN} with_fastapi:app", "fastapi", OF_FASTAPI),
    "quart": (f"{UVICORN} with_quart:app", None, ["", "background"]),
    "flask": (f"{GUNICORN} --preload --workers 2 with_flask:app", "flask", [*ANY, "stream"]),
    "django-wsgi": (f"{GUNICORN} with_django:wsgi", "django", ["", "stream"]),
    "django-asgi": (f"{UVICORN} with_django:asgi", "django", ["", "stream"]),
}
IN_ONE_BATCH = {"OTEL_TRACES_EXPORTER": "console", "OTEL_BSP_SCHEDULE_DELAY": 3_600_000}
SERVER = 2  # a span's kind


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(Path(__file__).with_name("programs") / "unedited", tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.fixture
def environment(service, folder):
    def make(**settings):
        ours = {"SERVICE_URL": service.url, "AGENTIDEM_JOURNAL": folder / "journal"}
        return unedited.environment(DJANGO_SETTINGS_MODULE="django_settings", **ours | settings)

    return make


@pytest.fixture
def run(environment, folder):
    def run_script(source, **settings):
        (folder / "script.py").write_text(textwrap.dedent(source))
        words = [unedited.BIN / "opentelemetry-instrument", unedited.BIN / "python", "script.py"]
        done = subprocess.run(
            words, env=environment(**settings), cwd=folder, capture_output=True, text=True
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done

    return run_script


def journal(folder):
    """The finished spans, each with its attributes as a dict."""
    rows = (folder / "journal").read_bytes().split(b"\n")[:-1]
    spans = [span for row in rows for span in servers.spans_in(json.loads(row))]
    for span in spans:
        pairs = span.get("attributes", ())
        span["attributes"] = {x["key"]: next(iter(x["value"].values())) for x in pairs}
    return [each for each in spans if attr.PENDING not in each["attributes"]]


def seals(folder):
    return [each for each in journal(folder) if attr.OPERATION_COUNT in each["attributes"]]


def written(folder):
    return [x for x in journal(folder) if x["attributes"].get(attr.REQUEST_KIND) == attr.WRITE]


def delivery_ids(spans):
    return Counter(each["attributes"].get(attr.DELIVERY_ID) for each in spans)


@pytest.mark.parametrize("app", APPS)
def test_a_redelivery_in_other_words_is_found_however_it_is_done(app, service, folder, environment):
    words, contribs, ways = APPS[app]
    paths = {f"evt_{how}": f"/hook?how={how}" for how in ways}
    paths |= {"evt_mounted": "/flask/hook"} if app == "fastapi" else {}
    answered = threading.Semaphore(0)
    service.routes["/answered"] = lambda _got: answered.acquire() and Answer()
    env = environment(beside=[contribs, "urllib"])
    with unedited.serving(words, env, folder) as client:
        client.get("/health").raise_for_status()
        for count, (event, path) in enumerate([*paths.items(), *paths.items()], 1):
            unedited.deliver(client, path, event).raise_for_status()
            if event.removeprefix("evt_") not in ("", "stream", "mounted"):
                answered.release()
            servers.wait_until(lambda n=count: len(written(folder)) == n, "the write")
        unedited.deliver(client, "/hook", "evt_once").raise_for_status()

    truth = Counter(json.loads(body)["to"] for _, body in service.effects)
    assert truth == dict.fromkeys(paths, 2) | {"evt_once": 1}
    assert delivery_ids(written(folder)) == delivery_ids(seals(folder)) == truth
    report = analyze(folder / "journal")
    assert codes(report) == ["possible_duplicate_write"] * len(paths)
    assert (report.evidence, report.counts.writes) == ("complete", truth.total())
    if contribs:  # its spans are still the server's, and ours are under them
        of_server = {each["spanId"] for each in journal(folder) if each["kind"] == SERVER}
        assert len(of_server) == truth.total() + 1
        assert of_server >= {each["parentSpanId"] for each in seals(folder)}


def test_a_killed_server_leaves_its_write_in_doubt(service, folder, environment):
    def kill(got):
        service.perform(got)
        os.kill(*json.loads(got.body).values())
        return DROP

    service.routes["/kill"] = kill
    with (
        unedited.serving(APPS["quart"][0], environment(), folder) as client,
        pytest.raises(httpx.TransportError),
    ):
        unedited.deliver(client, "/hook?how=kill", "evt_1")
    report = analyze(folder / "journal")
    assert (len(service.effects), report.safety) == (1, "inconclusive")
    assert "unknown_outcome" in codes(report)


def test_a_celery_retry_is_a_redelivery(service, folder, environment):
    service.spoil = [None, "drop"]
    with redis_server.running(folder) as redis, Celery(broker=redis.url()) as sender:
        once, twice = (sender.send_task("refund", [each]).id for each in ("pay_1", "pay_2"))
        words = "celery --app with_celery worker --concurrency 1 --without-mingle --without-gossip"
        env = environment(beside=["celery"], BROKER_URL=redis.url(), **IN_ONE_BATCH)
        with unedited.serving(words, env, folder):
            servers.wait_until(lambda: len(service.effects) == 3, "the tasks")
    assert delivery_ids(written(folder)) == delivery_ids(seals(folder)) == {once: 1, twice: 2}
    of_celery = {each["spanId"] for each in journal(folder) if each["name"] == "run/refund"}
    assert of_celery == {each["parentSpanId"] for each in seals(folder)}
    assert "possible_duplicate_write" in codes(analyze(folder / "journal"))
    assert (folder / "server.log").read_text().count('"name": "task refund"') == 3


def test_the_tasks_of_a_redelivered_webhook_are_tied(run, service, folder, environment):
    with redis_server.running(folder) as redis:
        run(
            """
            import flask
            from with_celery import reply

            app = flask.Flask("sender")

            @app.post("/")
            def hook():
                for person in flask.request.json:
                    reply.delay('{"id": "%s"}' % person)
                return ""

            for event, people in [("m1", ["ann", "bob"]), ("m2", ["eve"]), ("m2", ["eve"])]:
                app.test_client().post("/", json=people, headers={"webhook-id": event}).close()
            """,
            BROKER_URL=redis.url(),
        )
        words = "celery --app with_celery worker --concurrency 1 --without-mingle --without-gossip"
        with unedited.serving(words, environment(BROKER_URL=redis.url()), folder):
            servers.wait_until(lambda: len(service.effects) == 4, "the tasks")
    truth = Counter(json.loads(body)["to"] for _, body in service.effects)
    [found] = analyze(folder / "journal").findings
    assert truth == {"ann": 1, "bob": 1, "eve": 2}
    assert found.code == "possible_duplicate_write" and "'m2 > reply 1'" in found.message


@pytest.mark.parametrize("server", [UVICORN, f"{GUNICORN} -k uvicorn.workers.UvicornWorker"])
def test_sigterm_loses_no_batch_of_a_server(server, service, folder, environment):
    env = environment(AGENTIDEM_JOURNAL="", **IN_ONE_BATCH)
    with unedited.serving(f"{server} with_django:asgi", env, folder) as client:
        for _ in range(2):
            unedited.deliver(client, "/hook", "evt_1").raise_for_status()
    assert (folder / "server.log").read_text().count('"name": "POST /replies"') == 2


def test_sigterm_loses_no_batch_of_a_script_and_still_ends_it(service, folder, environment):
    source = "import os, time, work; work.post('/a', {}); os.kill(os.getpid(), 15); time.sleep(60)"
    words = [unedited.BIN / "opentelemetry-instrument", unedited.BIN / "python", "-c", source]
    env = environment(AGENTIDEM_JOURNAL="", **IN_ONE_BATCH)
    done = subprocess.run(words, env=env, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count('"name": "POST /a"')) == (-15, len(service.effects))
    assert service.effects


DELIVER_TO_FLASK = """
    import sys
    print(*sys.modules)
    from with_flask import app
    app.test_client().post("/hook", json={"id": 1}, headers={"webhook-id": "m1"}).close()
    app.test_client().get("/health").close()
"""


@pytest.mark.parametrize(
    ("settings", "writes", "invocations"),
    [
        ({}, 1, 1),
        ({"without": ["agentidem_clients"]}, 0, 1),
        ({"without": ["agentidem_flask"]}, 1, 0),
        ({"OTEL_PYTHON_EXCLUDED_URLS": "(,localhost/hook$"}, 1, 0),
        ({"without": ["agentidem"]}, 0, 0),
    ],
)
def test_what_is_switched_off(run, service, folder, settings, writes, invocations):
    (folder / "journal").touch()
    imported = set(run(DELIVER_TO_FLASK, **settings).stdout.split())
    found = len(service.effects), len(written(folder)), len(seals(folder))
    assert found == (1, writes, invocations)
    assert imported.isdisjoint({"flask", "starlette", "django", "celery", "agentidem_analyzer"})


@pytest.mark.parametrize(
    ("config", "settings", "mention"),
    [
        (b'[tools.refund]\nidentty = ["id"]', {}, "did you mean identity?"),
        (b'[services."a.test"]\nextends = 5', {}, "agentidem.toml"),
        (b"", {"AGENTIDEM_DELIVERY_ID": "heder.X-Id"}, "'heder.X-Id' is not"),
    ],
)
def test_a_typo_stops_nothing_but_is_not_safe(run, service, folder, config, settings, mention):
    (folder / "agentidem.toml").write_bytes(config)
    assert run(DELIVER_TO_FLASK, **settings).stderr.count(mention) == 1
    # An export that begins after the start of the process says so too.
    rows = (folder / "journal").read_text().splitlines(keepends=True)
    (folder / "journal").write_text("".join(x for x in rows if "requests not recorded" not in x))
    [found] = analyze(folder / "journal").findings
    assert (len(service.effects), found.code) == (1, "incomplete_evidence")
    assert mention in found.message


def test_an_app_that_configures_and_marks_its_own_work(run, service, folder):
    run(
        """
        import threading
        import flask, work
        from agentidem_otel import configure, invocation, write

        configure(file="journal")
        app, answered, threads = flask.Flask("own"), threading.Event(), []
        refund = write(name="refund", identity=str)(lambda of: work.post("/refunds", {"of": of}))

        @app.post("/")
        def hook():
            with invocation(delivery_id="its own"):
                refund("a")
            threads.append(threading.Thread(target=lambda: [answered.wait(), refund("b")]))
            threads[0].start()
            return ""

        app.test_client().post("/", headers={"webhook-id": "m1"}).close()
        answered.set()
        """
    )
    report = analyze(folder / "journal")
    assert (len(service.effects), report.counts.writes, report.findings) == (2, 2, [])
    assert (report.evidence, delivery_ids(written(folder))) == ("complete", {"its own": 1, "m1": 1})
    assert len({each["attributes"][attr.INVOCATION_ID] for each in seals(folder)}) == 1
    assert analyze(folder / "journal", state=folder / "state", grace=0).findings == []


def test_an_app_with_its_own_sdk_and_no_distro_loses_no_write_to_its_sampler(run, service, folder):
    done = run(
        """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export, sampling
        import work

        provider = TracerProvider(sampling.ALWAYS_OFF)
        provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
        trace.set_tracer_provider(provider)
        for _ in range(2):
            work.post("/refunds", {"of": "a"})
        """,
        AGENTIDEM_JOURNAL="",
        OTEL_PYTHON_CONFIGURATOR="none",
    )
    (folder / "console").write_text(done.stdout)
    assert (len(service.effects), codes(analyze(folder / "console"))) == (2, ["duplicate_write"])
