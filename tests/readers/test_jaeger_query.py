"""What a real Jaeger will not do on demand: fail, lower its cap, and ask for a password."""

import json
import threading
import time
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from agentidem_analyzer import InputError, Jaeger, analyze
from support import EPOCH, assert_refused, batch, codes, command, op


@pytest.fixture
def server():
    state = SimpleNamespace(spans=[], cap=10**6, fails=lambda: False, token=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = self.answer(dict(parse_qsl(urlsplit(self.path).query)))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def answer(self, query):
            if self.headers["Authorization"] != state.token:
                return 401, {}
            if state.fails():
                return 503, {}
            if not query:
                return 200, {"services": ["shop"]}
            first, last = (
                round(datetime.fromisoformat(query[f"query.start_time_{end}"]).timestamp() * 1e6)
                * 1000
                for end in ("min", "max")
            )
            found = [s for s in state.spans if first <= int(s["startTimeUnixNano"]) <= last]
            found = found[-min(state.cap, int(query["query.num_traces"])) :]
            if not found or query["query.service_name"] != "shop":
                return 404, {"error": {"httpCode": 404}}
            return 200, {"result": batch(found)}

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}"
        yield state
        http.shutdown()


def writes(count, apart=1):
    start = time.time() - EPOCH - 1000
    return [op(identity=f"p{n}", trace=n + 1, at=start + n * apart) for n in range(count)]


@pytest.mark.parametrize(("cap", "apart"), [(10**6, 1), (30, 1), (10**6, 0)])
def test_no_trace_is_missed(server, cap, apart):
    server.spans, server.cap = writes(250, apart), cap
    report = analyze(Jaeger(server.url, "shop"))
    assert (report.safety, report.counts.writes) == ("safe", 250)


def test_a_reply_that_stays_full_is_not_safe(server):
    server.spans, server.cap = writes(250, 0), 100
    assert analyze(Jaeger(server.url, "shop")).evidence == "incomplete"


def test_a_passing_failure_is_retried_and_a_lasting_one_is_not_safe(server):
    server.spans = writes(250)
    server.fails = iter([True] + [False] * 999).__next__
    assert analyze(Jaeger(server.url, "shop")).safe
    server.fails = iter([False] * 14 + [True] * 999).__next__
    assert codes(analyze(Jaeger(server.url, "shop", retries=0))) == ["incomplete_evidence"]
    with pytest.raises(InputError, match="HTTP 503"):
        analyze(Jaeger(server.url, "shop", retries=0))


def test_the_command_authenticates_and_links(server):
    server.spans, server.token = writes(1) + writes(1), "Bearer t"
    words = ["analyze", "--jaeger", server.url, "--json"]
    assert_refused(command(*words, "--service", "shop"), "HTTP 401", "--header")
    words += ["--header", "Authorization: Bearer t"]
    assert_refused(command(*words, "--service", "shp"), "nearest are: shop")
    [finding] = json.loads(command(*words, "--service", "shop").stdout)["findings"]
    assert finding["link"] == f"{server.url}/trace/{1:032x}"
