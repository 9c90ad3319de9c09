"""Whether a request gets a span, and what must happen before it is sent."""

from collections.abc import Callable
from functools import partial

from opentelemetry import context

from ... import attributes as attr
from ...channels.channel import A, Channel, Exchange
from ...contract.capture import enabled_by_environment
from ...contract.errors import SimulatedCrash
from ..attempt import Attempt
from ..background import Job, Pending, unsaved
from ..context import is_adopted
from ..strike import offered
from ..unseen import never_raises
from ..watch import Watch
from .recorded import Send, enclosing_attempt, lessons
from .tested import SendUnderTest, check_with_guard

_known_hosts: set[str] = set()
_MAX_HOSTS = 1024


def _describer(
    watch: Watch, channel: Channel[A], request: A, attempt: Attempt | None
) -> Callable[[], Exchange | None]:
    return partial(
        channel.describe,
        request,
        watch.clients.rules,
        only_reads=attempt is not None and attempt.operation.kind == attr.READ,
        captures=attempt.captures if attempt else bool(watch.run) or enabled_by_environment(),
    )


@never_raises
def start_send(
    watch: Watch, channel: Channel[A], request: A, described: Job[Exchange | None] | None = None
) -> Send | None:
    attempt, guard = enclosing_attempt(watch), watch.guard
    describe = _describer(watch, channel, request, attempt)
    try:
        exchange = described.result() if described else describe()
        # The SDK sets this while it exports. A span for that request would be exported in turn.
        is_an_export = context.get_current().get(context._SUPPRESS_INSTRUMENTATION_KEY)
        if exchange is None or (is_an_export and exchange.kind != attr.MODEL):
            return None
        answerer = check_with_guard(watch, channel, request, exchange) if guard else None
        if watch.invocation is not None and watch.invocation.killed:
            _stop_if_it_may_change(exchange)
        if watch.tracer is None:
            return None
        if attempt and attempt.operation.name == exchange.name and not attempt.operation.describe:
            exchange.attributes[attr.NAME] += " request"  # a fault is aimed at each by its name
        if guard or watch.run or watch.clients.model_replay:
            return SendUnderTest(watch, channel, request, exchange, describe, attempt, answerer)
        send = Send(watch, channel, request, exchange, describe, attempt)
        return send if offered.get() is None else SendUnderTest.strike(send)
    except Exception:  # with no send to answer it, it would go out
        check_with_guard(watch, channel, request, None)
        raise


def _stop_if_it_may_change(exchange: Exchange) -> None:
    if (exchange.writes or exchange.kind == attr.STORE) and not is_adopted():
        raise SimulatedCrash


async def start_send_async(watch: Watch, channel: Channel[A], request: A) -> Send | None:
    """It lets the event loop run while a large request is described, and its record is saved."""
    if watch.run or watch.guard:  # in a test, no thread of ours may decide the order of tasks
        return start_send(watch, channel, request)
    attempt, described = enclosing_attempt(watch), None
    if lessons:
        await lessons[-1].wait()
    if attempt and attempt.reading:  # so that its last request is in the journal before this one
        await attempt.reading.wait()
    # For a new host, the catalogue may have to read its files.
    if request.is_large or request.host not in _known_hosts:
        await (described := Job(_describer(watch, channel, request, attempt))).wait()
        if len(_known_hosts) >= _MAX_HOSTS:
            _known_hosts.clear()
        _known_hosts.add(request.host)
    records: list[Pending] = []
    token = unsaved.set(records)
    try:
        send = start_send(watch, channel, request, described)
    finally:
        unsaved.reset(token)
    if send is None:
        return None
    send.works_aside = type(send) is Send
    try:
        for record in records:
            await record.wait()
    except BaseException as cancelled:
        send.failed(cancelled, was_sent=False)
        raise
    return send
