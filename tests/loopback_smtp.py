"""A mail server on 127.0.0.1 that keeps the truth: who got which message."""

import threading
from socketserver import StreamRequestHandler, ThreadingTCPServer


class MailServer:
    def __init__(self, tls=None):
        self.refused: set[str] = set()
        # By command, such as "QUIT": an answer in place of the usual one, or None to hang up.
        self.answers: dict[str, str | None] = {}
        self.gives_ids = True
        self._lock = threading.Lock()
        self.reset()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.mail = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.effects: list[tuple[str, bytes]] = []
        # Every line that has come.
        self.got: list[bytes] = []
        # For each coming message: "drop" after its delivery, a status in place of it, or None.
        self.spoil = []

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def deliver(self, recipients, data):
        with self._lock:
            outcome = self.spoil.pop(0) if self.spoil else None
            if isinstance(outcome, int):
                return f"{outcome} Not taken"
            self.effects += [(recipient, data) for recipient in recipients]
            queued = f": queued as 4F{len(self.effects):08X}" if self.gives_ids else ""
        return None if outcome == "drop" else f"250 2.0.0 Ok{queued}"


class _Server(ThreadingTCPServer):
    daemon_threads = True

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self.mail, self.recipients = self.server.mail, None
        answer = "220 loopback"
        while answer is not None:
            self._say(answer)
            line = self._line().decode()
            answer = self._answer(line[:4].upper(), line) if line else None

    def _say(self, answer):
        self.wfile.write(f"{answer}\r\n".encode())

    def _line(self):
        if line := self.rfile.readline():
            self.mail.got.append(line)
        return line

    def _answer(self, verb, line):
        if verb in self.mail.answers:
            return self.mail.answers[verb]
        if verb == "MAIL":
            if self.recipients is not None:
                return "503 Nested MAIL command"
            self.recipients = []
        elif verb == "RCPT":
            recipient = line.partition("<")[2].partition(">")[0]
            if recipient in self.mail.refused:
                return "550 No such user"
            self.recipients.append(recipient)
        elif verb == "RSET":
            self.recipients = None
        elif verb == "DATA":
            return self._take_message() if self.recipients else "503 No recipients"
        usual = {"EHLO": "250-loopback\r\n250 AUTH PLAIN", "AUTH": "235 Ok", "QUIT": "221 Bye"}
        return usual.get(verb, "250 Ok")

    def _take_message(self):
        self._say("354 Go on")
        lines = []
        while (line := self._line()) != b".\r\n":
            if not line:
                return None
            lines.append(line.removeprefix(b"."))
        recipients, self.recipients = self.recipients, None
        return self.mail.deliver(recipients, b"".join(lines))
