"""Node's clients reach the relay, though they ignore its proxy variables."""

import shutil

import pytest

from agentidem_analyzer import test_command

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="it needs Node")

CLIENTS = {
    "fetch": "const send = (url) => fetch(url, {method: 'POST', body: 'a=1'}).then(x => x.text());",
    "request": """
const send = (url) => new Promise((done, fail) => require(url.split(":")[0])
  .request(url, {method: "POST"}, (x) => x.resume().on("end", done)).on("error", fail).end("a=1"));
""",
}
# Should the relay be missed, the test fails with no name looked up.
NO_LOOK_UPS = "require('dns').lookup = (name) => { throw Error(`${name} was looked up`); };"


@pytest.mark.parametrize("origin", ["https://pay.test", "http://pay.test:8080"])
@pytest.mark.parametrize("client", CLIENTS)
def test_an_address_that_is_fixed_in_code(client, origin, tmp_path, monkeypatch, looked_up):
    monkeypatch.chdir(tmp_path)
    # Only the user's own options bring the client.
    (tmp_path / "own.cjs").write_text(f"{NO_LOOK_UPS}{CLIENTS[client]} globalThis.send = send;")
    monkeypatch.setenv("NODE_OPTIONS", "--require ./own.cjs")
    argv = ["node", "-e", f"send('{origin}/refunds').catch(() => send('{origin}/refunds'))"]
    report = test_command(argv, cases=["lost_acknowledgement@POST%20/refunds+error=reset"])
    assert (report.baseline.safety, report.safety, looked_up) == ("safe", "unsafe", [])
    assert [each.partition(":")[0] for each in report.stood_in] == ["pay.test"]


def test_a_child_that_is_given_no_variables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    child = f"{NO_LOOK_UPS}{CLIENTS['fetch']} send('https://pay.test/refunds');"
    (tmp_path / "child.cjs").write_text(child)
    start = "child_process.spawn(process.execPath, ['child.cjs'], {env: {}})"
    report = test_command(["node", "-e", start], cases=["duplicate_delivery"])
    assert (report.safety, report.stood_in) == ("unsafe", ["pay.test"])


def test_an_unread_reply_keeps_a_program_alive_only_until_its_connection_is_closed(suite, service):
    source = """
    const agent = new http.Agent({keepAlive: true});
    const options = {method: "POST", headers: {"Idempotency-Key": "k"}, agent, timeout: 80000};
    const send = () => http.request(`${process.env.API}/refunds`, options, (reply) =>
      reply.statusCode < 500 ? reply.resume() : send()).end("a=1");
    send();
    """
    case = "lost_acknowledgement@POST%20/refunds+error=502"
    report = suite(["node", "-e", source], cases=[case], timeout=15)
    assert (report.safety, len(service.got), len(service.effects)) == ("safe", 2, 1)
