"""Taking a delivery through a queue in the process, to the worker that does its work."""

from contextvars import ContextVar
from typing import Any

from ..recording.context import current_invocation
from ..taps.patching import Method
from .delivery import OpenEnded, is_the_handler

# Not the stacks, which are mostly pools of connections.
CLASSES = (
    *("queue:Queue", "queue:PriorityQueue"),
    *("asyncio.queues:Queue", "asyncio.queues:PriorityQueue"),
)
# On a queue: by the id of each item in it, the invocations that have put that in.
_SENDERS = "_agentidem_senders"

_last_taken: ContextVar[int] = ContextVar("agentidem_last_taken", default=0)


def around_put(original: Method) -> Method:
    def put(queue: Any, item: object) -> Any:
        invocation = current_invocation.get()
        # What is put back is no new work, but a pool's connection.
        if isinstance(invocation, OpenEnded) and not _is_put_back(queue, item):
            vars(queue).setdefault(_SENDERS, {}).setdefault(id(item), []).append(invocation)
        return original(queue, item)

    return put


def around_get(original: Method) -> Method:
    def get(queue: Any) -> Any:
        item = original(queue)
        _last_taken.set(hash((id(queue), id(item))))
        senders = vars(queue).get(_SENDERS, {})
        if id(item) in senders:
            invocation = senders[id(item)].pop(0)
            if not senders[id(item)]:
                del senders[id(item)]
            current = current_invocation.get()
            if (current is None or isinstance(current, OpenEnded)) and not is_the_handler():
                current_invocation.set(invocation)
        return item

    return get


def _is_put_back(queue: object, item: object) -> bool:
    return _last_taken.get() == hash((id(queue), id(item)))
