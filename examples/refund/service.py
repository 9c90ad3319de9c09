"""A small payment service: real HTTP on 127.0.0.1, backed by SQLite.

Run it with `python -m examples.refund.service payments.db`.
"""

import json
import sqlite3
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

OPENING_BALANCE = 3000

_SCHEMA = """
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY,
    run INTEGER NOT NULL,
    kind TEXT NOT NULL,
    payment_id TEXT NOT NULL,
    amount INTEGER NOT NULL,
    idempotency_key TEXT,
    UNIQUE (run, kind, idempotency_key)
);
CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY);
"""


class Books:
    """A reset opens a new run and deletes nothing, so every test run can be audited later."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
        self._db.executescript("PRAGMA synchronous = OFF;" + _SCHEMA)
        self._lock = threading.Lock()
        self._run = 0

    def close(self) -> None:
        self._db.close()

    def reset(self) -> dict[str, Any]:
        with self._lock:
            self._run = self._db.execute("INSERT INTO runs DEFAULT VALUES").lastrowid or 0
            return {"run": self._run}

    def add(self, kind: str, payment_id: str, amount: int, key: str | None) -> dict[str, Any]:
        with self._lock:
            earlier = self._db.execute(
                "SELECT id FROM entries WHERE run = ? AND kind = ? AND idempotency_key = ?",
                (self._run, kind, key),
            ).fetchone()
            if earlier:
                return {"id": f"{kind}_{earlier[0]}", "run": self._run}
            row = self._db.execute(
                "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?)",
                (self._run, kind, payment_id, amount, key),
            )
            return {"id": f"{kind}_{row.lastrowid}", "run": self._run}

    def payment(self, payment_id: str) -> dict[str, Any]:
        with self._lock:
            refunds, refunded = self._db.execute(
                "SELECT count(*), total(amount) FROM entries "
                "WHERE run = ? AND kind = 'refund' AND payment_id = ?",
                (self._run, payment_id),
            ).fetchone()
        return {"amount": 2500, "refunds": refunds, "balance": OPENING_BALANCE - int(refunded)}


@contextmanager
def serving(database: Path, port: int = 0) -> Iterator[str]:
    """Serve in the background, and give the address."""
    books = Books(database)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._reply(books.payment(self.path.rpartition("/")[2]))

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/reset":
                self._reply(books.reset())
                return
            kind, key = self.path.strip("/"), self.headers["Idempotency-Key"]
            self._reply(books.add(kind, body["payment_id"], body.get("amount", 0), key))

        def _reply(self, data: dict[str, Any]) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(data).encode())

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with closing(books), ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


if __name__ == "__main__":
    with serving(Path(sys.argv[1]), port=8765) as address:
        print(f"Serving on {address}; Ctrl-C stops it.")
        threading.Event().wait()
