"""The services that the agents call, which count what they really made."""

import json

from loopback import DROP, Answer, Service
from loopback_smtp import MailServer

from .clients import Address

_COMPLETION = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "Done."}}]}


class World:
    def __init__(self):
        self._api, self._mail = Service(), MailServer()
        self._api.routes = {
            "/": self._send_message,
            "/claim": lambda _got: Answer(201 if self._api.claim() else 409),
            "/v1/chat/completions": self._complete,
            "/v1/refunds": self._refund,
        }
        self.address = Address(
            api=self._api.url, mail=f"smtp://127.0.0.1:{self._mail.port}", claims=self._api.url
        )

    def reset(self, agent, *, writes=(), model=()):
        """`writes` and `model` say what becomes of each coming request, if not the usual.

        A write is "refused" with a rate limit, or is made and then its reply is "dropped" or
        "replaced" by a 502. An "unavailable" service answers 503 and makes nothing.
        """
        self._api.reset()
        self._mail.reset()
        self._api.honours_keys = agent.key != "ignored"
        self._writes, self._model = list(writes), list(model)
        # A mail server has no gateway before it, and has one way to say "later".
        self._mail.spoil = ["drop" if x in ("dropped", "replaced") else 451 for x in writes]

    @property
    def effects(self):
        return len(self._api.effects) + len(self._mail.effects)

    def close(self):
        self._api.close()
        self._mail.close()

    def _refund(self, got):
        return self._write(got, None, lambda made: {"id": made, "object": "refund"})

    def _send_message(self, got):
        key = json.loads(got.body).get("MessageDeduplicationId")
        return self._write(got, key, lambda made: {"MessageId": made})

    def _write(self, got, key, body_of):
        fate = self._writes.pop(0) if self._writes else None
        if fate in ("refused", "unavailable"):
            return _error(429 if fate == "refused" else 503)
        made = self._api.perform(got, key)
        return {"dropped": DROP, "replaced": _error(502), None: Answer(body=body_of(made))}[fate]

    def _complete(self, _got):
        fate = self._model.pop(0) if self._model else None
        return {"dropped": DROP, "unavailable": _error(503), None: Answer(body=_COMPLETION)}[fate]


def _error(status):
    return Answer(status, {"error": {"message": "Try again later."}})
