"""smtplib. A message is sent at DATA, which `sendmail` and `send_message` both come to."""

import copy
import errno
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..channels.mail_server import MailServer
from ..channels.messages import Answer, Body, Break, Reply
from ..channels.smtp import SMTP, Mail, recipients_in
from ..recording.send import Send, start_send
from ..recording.unseen import never_raises
from .patching import Method, patch, watching

# The client's attribute for what is known of its connection.
_SESSION = "_agentidem_session"
# After any other, such as AUTH or STARTTLS, a fresh connection would not be this one's equal.
_PLAIN_COMMANDS = ("EHLO", "HELO", "LHLO", "MAIL", "RCPT", "DATA", "RSET", "NOOP", "VRFY")


@dataclass(kw_only=True)
class _Session:
    host: str | None = None
    # Opens a connection like this one for the client that it is given. None if that cannot be done.
    connect: Callable[[Any], Any] | None = None
    # The MAIL and RCPT commands that the server has accepted for the coming message.
    envelope: list[str] = field(default_factory=list)
    unanswered: str = ""
    is_in_data: bool = False
    was_sent: bool = False


def install(library: Any) -> None:
    patch(library.SMTP, "connect", _hook_connect)
    patch(library.SMTP, "starttls", _hook_starttls)
    patch(library.SMTP, "send", _hook_send)
    patch(library.SMTP, "getreply", _hook_getreply)
    patch(library.SMTP, "data", partial(_hook_data, library))


def _session_of(client: Any) -> _Session:
    if _SESSION not in vars(client):
        vars(client)[_SESSION] = _Session()
    session: _Session = vars(client)[_SESSION]
    return session


def _hook_connect(original: Method) -> Method:
    def connect(client: Any, *args: Any, **kwargs: Any) -> Any:
        host = args[0] if args else kwargs.get("host", "localhost")
        server = _guard(client, host, args[1] if len(args) > 1 else kwargs.get("port"))
        vars(client)[_SESSION] = _Session(
            host=host, connect=lambda other: original(other, *args, **kwargs)
        )
        if server is None:
            return original(client, *args, **kwargs)
        client.sock, client.file = server, None
        return client.getreply()

    return connect


def _hook_starttls(original: Method) -> Method:
    def starttls(client: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(client.sock, MailServer):
            return original(client, *args, **kwargs)
        client.helo_resp = client.ehlo_resp = None
        return client.docmd("STARTTLS")

    return starttls


@never_raises
def _guard(client: Any, host: str, port: int | str | None) -> MailServer | None:
    """A mail server is only ever written to, so not even the login is sent. Gives its stand-in."""
    if (watch := watching()) is not None and (guard := watch.guard) is not None:
        if not port and host.count(":") == 1:
            host, _, port = host.partition(":")
        number = int(port) if str(port).isdigit() and port else client.default_port
        if guard.substitute and watch.tracer and guard.holds_back(host, number):
            return MailServer(host, number, partial(guard.refuse_unanswered, "A mail"))
        guard.check_connection(host, number, "A mail")
    return None


def _hook_send(original: Method) -> Method:
    def send(client: Any, s: Any) -> None:
        session = _session_of(client)
        if not session.is_in_data:
            _note_command(session, s)
        is_message = session.is_in_data and not isinstance(s, str)
        session.was_sent |= is_message
        try:
            original(client, s)
        except OSError:
            session.was_sent &= not is_message
            raise

    return send


@never_raises
def _note_command(session: _Session, sent: str | bytes) -> None:
    command = sent if isinstance(sent, str) else bytes(sent).decode(errors="replace")
    verb = command[:4].upper()
    session.unanswered = command if verb in ("MAIL", "RCPT") else ""
    if verb not in _PLAIN_COMMANDS:
        session.connect = None


def _hook_getreply(original: Method) -> Method:
    def getreply(client: Any) -> Any:
        reply = original(client)
        _note_reply(_session_of(client), reply)
        return reply

    return getreply


@never_raises
def _note_reply(session: _Session, reply: tuple[int, bytes]) -> None:
    command, session.unanswered = session.unanswered, ""
    if command and 200 <= reply[0] < 300:
        is_first = command[:4].upper() == "MAIL"
        session.envelope = [command] if is_first else [*session.envelope, command]


def _hook_data(library: Any, original: Method) -> Method:
    def data(client: Any, msg: Any) -> Any:
        session = _session_of(client)
        send = _start(client, session, msg)
        if send is None:
            return original(client, msg)
        session.was_sent = False
        try:
            for wait in send.waits():
                wait.run()
            answer = send.instead()
            if answer is None:
                session.is_in_data = True
                reply = original(client, msg)
        except BaseException as error:
            send.failed(error, was_sent=session.was_sent)
            raise
        finally:
            session.is_in_data = False
        if answer is None:
            _note_answer(library, client, send, reply)
            answer = _after(client, send)
        elif isinstance(answer, Reply):
            client._rset()  # the server is still waiting for the message
        return reply if answer is None else _give(library, client, send, answer)

    return data


@never_raises
def _start(client: Any, session: _Session, message: str | bytes) -> Send | None:
    watch = watching()
    if watch is None:
        return None
    peer = None
    with suppress(AttributeError, OSError):
        peer = client.sock.getpeername()
    address, port = peer[:2] if isinstance(peer, tuple) else (peer or "", None)
    mail = Mail(
        host=(session.host or client._host or address).removesuffix(f":{port}"),
        port=port,
        recipients=recipients_in(session.envelope),
        body=Body(_as_sent(message)),
        is_over_a_unix_socket=isinstance(peer, str),
    )
    if watch.run is not None and session.connect is not None:
        twin = copy.copy(client)
        del vars(twin)[_SESSION]
        twin.sock = twin.file = twin.helo_resp = twin.ehlo_resp = None
        mail.send_again = partial(_send_again, twin, session.connect, session.envelope, message)
    return start_send(watch, SMTP, mail)


def _as_sent(message: str | bytes) -> bytes:
    if isinstance(message, str):
        return re.sub(r"\r\n|\n|\r", "\r\n", message).encode(errors="replace")
    return bytes(message)


def _send_again(
    model: Any, connect: Callable[[Any], Any], envelope: list[str], message: str | bytes
) -> Reply:
    client = copy.copy(model)
    try:
        connect(client)
        client.ehlo_or_helo_if_needed()
        for command in envelope:
            client.send(command)
            client.getreply()
        status, text = client.data(message)
        with suppress(OSError):
            client.quit()
        return Reply(status=status, body=text)
    finally:
        client.close()


@never_raises
def _note_answer(library: Any, client: Any, send: Send, reply: tuple[int, bytes]) -> None:
    status, text = reply
    assert isinstance(send.request, Mail)
    # An LMTP server answers for each recipient, and smtplib reads only the first answer.
    is_partial = isinstance(client, library.LMTP) and len(send.request.recipients) > 1
    if status < 0 or (is_partial and status >= 300):  # -1 is an answer that could not be read
        send.failed(library.SMTPDataError(status, text))
    else:
        send.replied(status, dict)
        send.received(text)


def _after(client: Any, send: Send) -> Answer | None:
    try:
        return send.after() if send.must_read_ahead else None
    except BaseException:
        client.close()
        raise
    finally:
        send.end(is_whole=True)


def _give(library: Any, client: Any, send: Send, answer: Answer) -> tuple[int, bytes]:
    if isinstance(answer, Reply):
        return answer.status, answer.body
    client.close()
    if answer is Break.CLOSED:
        raise send.injected(library.SMTPServerDisconnected("Connection unexpectedly closed"))
    cause: OSError = TimeoutError("timed out")
    if answer is Break.RESET:
        cause = ConnectionResetError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
    error = library.SMTPServerDisconnected(f"Connection unexpectedly closed: {cause}")
    error.__context__ = send.injected(cause)
    raise send.injected(error)
