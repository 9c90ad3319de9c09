"""The spans of one MCP session's tool calls, exported as the environment says."""

import logging
from contextvars import Context
from pathlib import Path

from opentelemetry import context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from agentidem_otel.catalogue.config import ConfigError, find_config, load_rules
from agentidem_otel.catalogue.own import load_catalogue
from agentidem_otel.catalogue.rules import find
from agentidem_otel.channels import mcp
from agentidem_otel.channels.rules import RequestRules
from agentidem_otel.contract.logs import log
from agentidem_otel.export.configure import configure
from agentidem_otel.recording.context import Clients, app_tracer
from agentidem_otel.recording.send import Send, start_send
from agentidem_otel.recording.unseen import record_unseen
from agentidem_otel.recording.watch import Watch


class CallSpans:
    """For one thread at a time."""

    def __init__(self, program: str, file: Path | None, config: Path | None) -> None:
        logging.basicConfig(format="agentidem-otel: %(message)s")
        self._provider = configure(file=file, clients=False)
        self._watch = Watch(Clients(_rules(config)), app_tracer(), None, None)
        self._conversation = mcp.Conversation(program, 0)
        self._open: dict[str, Send] = {}

    def hear_client(self, line: bytes) -> None:
        for message in mcp.messages_in(line):
            if call := self._conversation.call_in(message):
                self._give_up(mcp.id_of(message))
                if send := Context().run(self._start, call):
                    self._open[mcp.id_of(message)] = send
            elif cancelled := mcp.cancelled_by(message):
                self._give_up(cancelled)

    def _start(self, call: mcp.ToolCall) -> Send | None:
        """In the caller's trace, if the call says which that is."""
        if isinstance(parent := find(call.message, "params._meta.traceparent"), str):
            context.attach(TraceContextTextMapPropagator().extract({"traceparent": parent}))
        return start_send(self._watch, mcp.MCP, call)

    def hear_server(self, line: bytes) -> None:
        for message in mcp.messages_in(line):
            answered = self._conversation.answered_by(message)
            if answered is not None and (send := self._open.pop(answered, None)):
                reply = mcp.reply_of(message)
                send.replied(reply.status, dict)
                send.received(reply.body)
                send.end(is_whole=True)

    def _give_up(self, call_id: str) -> None:
        if send := self._open.pop(call_id, None):
            send.failed(ConnectionError("the tool server gave no reply"))

    def close(self) -> None:
        for each in list(self._open):
            self._give_up(each)
        self._provider.shutdown()


def _rules(given: Path | None) -> RequestRules:
    try:
        config = given or find_config()
        return RequestRules(load_rules(config=config) if config else {}, load_catalogue(config))
    except (ConfigError, OSError) as error:
        log.warning("recording tool calls with no rules: %s", error)
        record_unseen(f"the rules of the config: {error}")
        return RequestRules()
