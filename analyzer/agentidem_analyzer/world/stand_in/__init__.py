"""The services and the model that the suite brings along. Each run has its own."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.lookup import Catalogue
from agentidem_otel.channels.channel import Channel, Exchange
from agentidem_otel.channels.http import HTTP, Request, graphql, json_rpc
from agentidem_otel.channels.messages import Ask, Reply
from agentidem_otel.channels.smtp import SMTP, Mail
from agentidem_otel.channels.substitute import Answerer, Given

from ...running.wall_clock import unmoved
from ..witness import Seen, StoodIn
from . import aws, echo
from .addresses import Address
from .model import Model
from .script import Script
from .services import Services, envelope_of
from .stubborn import Stubborn


class StandIn:
    """A `Substitute`, and the witness of what it was sent."""

    def __init__(
        self,
        script: Script | None,
        *,
        addresses: Sequence[Address] = (),
        catalogue: Catalogue | None = None,
    ) -> None:
        self._services = Services()
        self.stubborn = Stubborn()
        self._model = Model(script, self.stubborn) if script else None
        self._addresses = addresses
        self._echo = echo.Echo(catalogue or Catalogue())
        self._aws = aws.Aws()
        self._lock = threading.RLock()
        self._written_to: set[str] = set()
        self._answered: dict[tuple[str, str], None] = {}
        self._whole_batches: dict[str, None] = {}
        self._guesses: list[int] = []
        self._by_channel: dict[Channel[Any], Callable[..., Answerer | None]] = {
            HTTP: self._for_a_request,
            SMTP: self._for_a_mail,
        }

    def answerer_for(
        self, channel: Channel[Any], ask: Ask, exchange: Exchange, *, may_go_out: bool
    ) -> Answerer | None:
        choose = self._by_channel.get(channel)
        return choose(ask, exchange, may_go_out=may_go_out) if choose else None

    def _for_a_mail(self, ask: Mail, exchange: Exchange, *, may_go_out: bool) -> Answerer | None:
        return None if may_go_out else partial(self._answer, "mail", echo.take_mail, ask, exchange)

    def _for_a_request(
        self, ask: Request, exchange: Exchange, *, may_go_out: bool
    ) -> Answerer | None:
        if exchange.kind == attr.MODEL:
            return self._model.answerer_for(ask, exchange) if self._model else None
        if may_go_out:
            return None
        if chosen := self._choose(ask, exchange):
            return partial(self._answer, *chosen, ask, exchange)
        if not exchange.writes:  # the real service has seen none of the writes
            self._note_guess(ask, exchange)
        return None

    def _choose(self, request: Request, exchange: Exchange) -> tuple[str, Answerer] | None:
        if answerer := self._services.answerer_for(request, exchange):
            return "service", answerer
        service = exchange.service.name if exchange.service else None
        is_named = self._variable_of(request) or any(x.service == service for x in self._addresses)
        if aws.is_for_aws(request):
            is_played = aws.can_be_played(request) and (
                exchange.writes or is_named or aws.has_moto()
            )
            return ("moto", partial(self._aws.answer, request, exchange)) if is_played else None
        if exchange.protocol in (graphql.PROTOCOL, json_rpc.PROTOCOL):
            return None  # their replies have a form that only the service knows
        envelope = envelope_of(service or "")
        if exchange.writes:
            write = partial(self._echo.write, request, exchange)
            return "echo", partial(echo.wrapped, envelope, write)
        if is_named or self._echo.was_sent(request):
            return "echo", partial(echo.wrapped, envelope, partial(self._echo.read, request))
        return None

    def _answer(
        self, by: str, answerer: Answerer, ask: Ask, exchange: Exchange, scenario: str | None
    ) -> Given:
        with self._lock:
            given = answerer(scenario)
            self._answered[self._name_of(ask, exchange), by] = None
            # A service's own data says which of its writes can fail in part.
            is_whole = by != "service" and exchange.writes and not given.open_to
            if is_whole and _has_items(exchange.fields):
                self._whole_batches[exchange.name] = None
            self.note(given, ask, exchange)
        return given

    def note(self, given: Given, ask: Ask, exchange: Exchange) -> None:
        """Of each answer, the tape's included."""
        with self._lock:
            if given.is_a_guess:
                self._note_guess(ask, exchange)
            if exchange.writes:
                self._written_to |= {ask.host, self._name_of(ask, exchange)}

    def _note_guess(self, ask: Ask, exchange: Exchange) -> None:
        """Before any write, a look-up has nothing to miss."""
        if not self._written_to.isdisjoint((ask.host, self._name_of(ask, exchange))):
            self._guesses.append(unmoved(time.time_ns()) // 1000)

    def _variable_of(self, ask: Ask) -> str | None:
        at = (each for each in self._addresses if each.host.matches(ask.host, ask.port))
        return next((each.variable for each in at), None)

    def _name_of(self, ask: Ask, exchange: Exchange) -> str:
        return exchange.service.name if exchange.service else self._variable_of(ask) or ask.host

    def listener_for(
        self, channel: Channel[Any], ask: Ask, exchange: Exchange
    ) -> Callable[[Reply], None] | None:
        return None

    @property
    def misfit(self) -> str | None:
        """Why the script did not fit a request."""
        return self._model.misfit if self._model else None

    def seen(self) -> list[Seen]:
        return self._services.seen()

    def stood_in(self) -> StoodIn:
        with self._lock:
            return StoodIn(
                services=tuple(self._answered),
                guesses=tuple(self._guesses),
                whole_batches=tuple(self._whole_batches),
                repeated_a_call=self.stubborn.has_repeated,
                last_tool_result=self._model.last_result if self._model else "",
            )


def _has_items(body: Any) -> bool:
    """Whether the body is a list of several objects, or holds one near its top."""
    level = [body]
    for _ in range(3):
        if any(isinstance(x, list) and len(x) > 1 and isinstance(x[0], dict) for x in level):
            return True
        level = [inner for each in level if isinstance(each, dict) for inner in each.values()]
    return False
