"""With no fault, the relay changes nothing but the address."""

import gzip
import socketserver
import ssl
import threading
from contextlib import closing
from pathlib import Path

import pytest
import trustme

from agentidem_analyzer import BaselineError, test_command
from loopback import Answer, Service
from loopback_smtp import MailServer

RAW = """
    import socket
    client = socket.create_connection((URL.hostname, URL.port))
    def read_to_the_end():
        return client.makefile("rb").read()
"""


def baseline(argv, url=None, **options):
    upstream = {"API": url} if url else ()
    return test_command(argv, upstream=upstream, dry_run=True, **options)


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context, whose authority the suite is told to trust."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "sandbox.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "sandbox.pem"))
    return context


@pytest.fixture
def secure(tls):
    with closing(Service(tls)) as made:
        yield made


@pytest.fixture
def raw_server():
    """Starts a server whose every connection is given to a function."""
    servers = []

    def start(handle):
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), lambda peer, *_: handle(peer))
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server.server_address[1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def read_until(peer, end):
    data = b""
    while not data.endswith(end) and (piece := peer.recv(1)):
        data += piece
    return data


def test_the_bytes_are_the_same_both_ways(script, raw_server):
    head = (
        b"POST /a%2Fb?x=1&x=2 HTTP/1.1\r\nHost: HOST\r\nx-ODD: \xe9\r\nCookie: a\r\nCookie: b\r\n"
    )
    request = head + b"Content-Length: 3\r\n\r\n\x00\xff!"
    reply = b"HTTP/1.1 299 Fine By Me\r\nSet-Cookie: a\r\nset-cookie: b\r\nConnection: close\r\n"
    reply += b"Content-Length: 2\r\n\r\n\xfe\x01"
    got = []
    port = raw_server(lambda peer: (got.append(read_until(peer, b"!")), peer.sendall(reply)))
    argv = script(
        RAW + f"    client.sendall({request!r}); open('got', 'wb').write(read_to_the_end())"
    )
    baseline(argv, f"http://127.0.0.1:{port}")
    assert got == [request.replace(b"HOST", b"127.0.0.1:%d" % port)]
    assert sorted(Path("got").read_bytes().split(b"\r\n")) == sorted(reply.split(b"\r\n"))


def test_keep_alive_chunks_and_compression(script, raw_server, service):
    service.routes["/zipped"] = lambda got: Answer(
        body=iter([gzip.compress(b'{"id": "re_9"}')]), headers={"Content-Encoding": "gzip"}
    )
    argv = script("""
        import gzip
        connection = http.client.HTTPConnection(URL.hostname, URL.port)
        def ask(*args, **more):
            connection.request(*args, **more)
            return connection.getresponse().read()
        ask("HEAD", "/")
        port = connection.sock.getsockname()
        ask("POST", "/pieces", iter([b"a" * 3_000_000, b"b"]), {"Expect": "100-continue"})
        body = ask("POST", "/zipped", gzip.compress(b'{"n": 1}'), {"Content-Encoding": "gzip"})
        assert gzip.decompress(body) == b'{"id": "re_9"}'
        assert connection.sock.getsockname() == port
    """)
    pieces, zipped = baseline(argv, service.url).baseline.operations
    assert service.got[1].body == b"a" * 3_000_000 + b"b"
    assert service.got[1].headers["transfer-encoding"] == "chunked"
    assert (pieces.effect_id, zipped.effect_id, zipped.arguments) == ("re_1", "re_9", {"n": 1})


def test_events_are_passed_on_as_they_come(script, service):
    seen = threading.Event()

    def events():
        yield b"data: 1\n\n"
        yield b"data: 2\n\n" if seen.wait(20) else b"data: it was held back\n\n"

    stream = {"Content-Type": "text/event-stream"}
    service.routes["/v1/chat/completions"] = lambda _: Answer(body=events(), headers=stream)
    service.routes["/seen"] = lambda _: seen.set() or Answer(body={})
    argv = script("""
        connection = http.client.HTTPConnection(URL.hostname, URL.port)
        connection.request("POST", "/v1/chat/completions", "{}")
        reply = connection.getresponse()
        assert reply.read(9) == b"data: 1\\n\\n"
        send("/seen")
        assert reply.read() == b"data: 2\\n\\n"
    """)
    assert baseline(argv, service.url).coverage.model_calls == 1


def test_a_service_that_closes_each_connection(script, raw_server):
    reply = b"HTTP/1.0 200 OK\r\n\r\n{}"
    port = raw_server(lambda peer: (read_until(peer, b"\r\n\r\n"), peer.sendall(reply)))
    argv = script("""
        connection = http.client.HTTPConnection(URL.hostname, URL.port)
        for path in ("/a", "/b"):
            connection.request("POST", path)
            assert connection.getresponse().read() == b"{}"
    """)
    assert len(baseline(argv, f"http://127.0.0.1:{port}").baseline.operations) == 2


def test_the_path_and_the_login_stay_and_a_redirect_stays_on_the_relay(script, service):
    there = {"Location": f"{service.url}/v2/refunds"}
    service.routes["/v1/refunds"] = lambda _: Answer(307, headers=there)
    argv = script("""
        assert (URL.path, URL.username, URL.password) == ("/v1", "me", "pw")
        connection = http.client.HTTPConnection(URL.hostname, URL.port)
        connection.request("POST", "/v1/refunds")
        assert connection.getresponse().headers["Location"] == f"http://127.0.0.1:{URL.port}/v2/refunds"
    """)
    assert baseline(argv, f"http://me:pw@127.0.0.1:{service.port}/v1").baseline.requests


def test_a_lost_reply_of_the_services_own_reaches_the_command(script, service):
    service.spoil = ["drop"]
    report = baseline(script("retry(send, on=ConnectionError)"), service.url)
    assert [each.status for each in report.baseline.operations] == ["UNKNOWN", "SUCCESS"]
    assert len(service.effects) == 2


def test_an_https_service_is_verified(script, secure, monkeypatch):
    assert baseline(script("send()"), secure.url).baseline.safe
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(BaselineError, match=r"certificate of 127\.0\.0\.1:\d+ is not trusted"):
        baseline(script("send()"), secure.url)
    assert len(secure.got) == 1


def test_only_the_named_host_is_opened(script, secure, service, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.1")
    argv = script(f"""
        from urllib.request import urlopen
        open("authority", "w").write(os.environ["SSL_CERT_FILE"])
        for url in ("https://localhost:{secure.port}/named", "{secure.url}/other",
                    "http://localhost:{service.port}/plain", os.environ["API"] + "/variable"):
            urlopen(url, b"{{}}").read()
    """)
    report = baseline(argv, service.url, proxy=["LOCALHOST", "unused.test"])
    names = [each.name for each in report.baseline.operations]
    assert names == ["POST /named", "POST /plain", "POST /variable"]
    assert [each.path for each in secure.got + service.got] == [
        "/named",
        "/other",
        "/plain",
        "/variable",
    ]
    passed, unused = report.not_covered[:2]
    assert f"127.0.0.1:{secure.port}, which --proxy does not name" in passed
    assert "nothing was sent through unused.test" in unused
    assert not Path(Path("authority").read_text()).parent.exists()


def test_a_client_that_trusts_only_its_own_authorities(script, secure):
    argv = script(f"""
        import ssl, urllib.request
        context = ssl.create_default_context(cafile="sandbox.pem")
        urllib.request.urlopen("{secure.url}", b"{{}}", context=context)
    """)
    with pytest.raises(BaselineError, match="refused the relay's certificate"):
        baseline(argv, proxy="127.0.0.1")
    assert secure.got == []


@pytest.mark.parametrize(
    ("opening", "answer", "named"),
    [
        (
            b"GET /ws HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
            b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
            "A WebSocket",
        ),
        (b"PRI * HTTP/2.0\r\n\r\n", b"", "HTTP/2"),
    ],
)
def test_what_cannot_be_judged_passes_through(script, raw_server, service, opening, answer, named):
    def echo(peer):
        read_until(peer, b"\r\n\r\n")
        peer.sendall(answer + b"\x81hello")
        peer.sendall(read_until(peer, b"\x00"))

    argv = script(f"""
        import socket
        send()
        client = socket.create_connection(("127.0.0.1", urlsplit(os.environ["OTHER"]).port))
        client.sendall({opening!r})
        replies = client.makefile("rb")
        assert replies.read({len(answer) + 6}) == {answer!r} + b"\\x81hello"
        client.sendall(b"\\x82bye\\x00")
        assert replies.read() == b"\\x82bye\\x00"
    """)
    upstream = {"API": service.url, "OTHER": f"ws://127.0.0.1:{raw_server(echo)}"}
    report = test_command(argv, upstream=upstream, dry_run=True)
    assert report.not_covered[0].startswith(named)


@pytest.mark.parametrize(
    ("rest", "status", "why"),
    [
        ("b'X: ' + b'a' * 400_000", 431, "headers are over 256 KiB"),
        ("b'Content-Length: 67108865\\r\\n\\r\\n'", 413, "body is over 64 MiB"),
        ("b'no colon secret\\r\\n\\r\\n'", 400, "not valid HTTP"),
    ],
)
def test_limits(script, service, rest, status, why):
    argv = script(
        RAW
        + f"""    try:
        client.sendall(b"POST / HTTP/1.1\\r\\nHost: h\\r\\n" + {rest})
    except OSError:
        pass
    print(client.recv(12))
    """
    )
    with pytest.raises(BaselineError, match=f"(?s){why}.*HTTP/1.1 {status}") as raised:
        baseline(argv, service.url)
    assert (service.got, "secret" in str(raised.value)) == ([], False)


def test_credentials_pass_through_and_are_not_recorded(script, service, tmp_path):
    argv = script("""
        connection = http.client.HTTPConnection(URL.hostname, URL.port)
        headers = {"Authorization": "Basic hunter2", "X-Own": "hunter2", "Cookie": "s=hunter2"}
        print(headers)
        connection.request("POST", "/refunds?api_key=hunter2", '{"password": "hunter2"}', headers)
        connection.getresponse().read()
    """)
    report = test_command(
        [*argv, "--password", "hunter2", "-H", "Authorization: Bearer hunter2", "-u", "me:hunter2"],
        upstream={"API": f"http://me:hunter2@127.0.0.1:{service.port}"},
        cases=["lost_acknowledgement"],
        spans_out=tmp_path / "spans.jsonl",
    )
    assert service.got[0].headers["authorization"] == "Basic hunter2"
    assert report.results[0].execution == "failed"
    assert "hunter2" not in report.model_dump_json() + (tmp_path / "spans.jsonl").read_text()


@pytest.mark.parametrize("scheme", ["smtp", "smtps"])
def test_mail(script, tls, scheme):
    argv = script(f"""
        import smtplib, ssl
        secure = {{"context": ssl.create_default_context()}} if "{scheme}" == "smtps" else {{}}
        connect = smtplib.SMTP_SSL if secure else smtplib.SMTP
        def mail():
            with connect(URL.hostname, URL.port, "h", **secure) as smtp:
                smtp.login("me", "pw")
                smtp.sendmail("a@x.test", ["b@x.test", "nobody@x.test"], "Subject: Hi\\n\\n.dot\\n")
        retry(mail)
    """)
    with closing(MailServer(tls if scheme == "smtps" else None)) as server:
        server.refused = {"nobody@x.test"}
        made = []

        def reset():
            made.append(server.effects)
            server.reset()

        cases = ["late_commit", "before_operation_failure@SMTP%20send+error=429"]
        upstream = {"API": f"{scheme}://127.0.0.1:{server.port}"}
        report = test_command(argv, upstream=upstream, reset=reset, cases=cases)
        reset()
    mail = ("b@x.test", b"Subject: Hi\r\n\r\n.dot\r\n")
    assert made[1:] == [[mail], [mail, mail], [mail]]
    assert [run.safety for run in report.runs] == ["safe", "unsafe", "safe"]


def test_a_client_that_sleeps_on_its_connection_meets_no_fault(suite, script, service):
    argv = script("""
        connection = http.client.HTTPConnection(URL.hostname, URL.port)
        for path in ("/refunds", "/mails"):
            connection.request("POST", path, "{}")
            connection.getresponse().read()
            time.sleep(5 * (path == "/refunds"))
    """)
    report = suite(argv, dry_run=True)
    assert report.baseline.execution == "succeeded"
    assert [path for path, _ in service.effects] == ["/refunds", "/mails"]
