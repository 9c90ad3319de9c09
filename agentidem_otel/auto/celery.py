"""Each run of a Celery task as a delivery. A retry and a redelivery keep the task's id.

A task that a delivery sends has an id made of that delivery's, so that a redelivery's matches it.
"""

from functools import wraps
from typing import Any

from ..export.configure import flush
from ..recording.context import current_invocation
from ..taps.patching import Method
from .delivery import Delivery, OpenEnded, is_recorded, is_within_a_delivery

_IS_OURS = "_agentidem_delivers"
_HEADER = "agentidem_delivery_id"


def around_send(original: Method) -> Method:
    def send_task(app: Any, name: str, *args: Any, **options: Any) -> Any:
        invocation, running = current_invocation.get(), app.current_worker_task
        is_a_retry = bool(running) and options.get("task_id") == running.request.id
        if isinstance(invocation, OpenEnded):
            given = _id_of(running) if is_a_retry else invocation.id_for_next(name)
            if given:
                options["headers"] = {**(options.get("headers") or {}), _HEADER: given}
        return original(app, name, *args, **options)

    return send_task


def _id_of(task: Any) -> str:
    request = task.request
    return str((request.headers or {}).get(_HEADER) or request.get(_HEADER) or request.id)


def around_build_tracer(original: Method, is_on: Method) -> Method:
    """Not by Celery's signals, which would put another instrumentation's span in any order."""
    from celery.signals import worker_process_shutdown

    # A child of the prefork pool ends with no exit handlers, and so with no last batch.
    worker_process_shutdown.connect(_flush, weak=False)

    def build_tracer(name: str, task: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(task.run, _IS_OURS):
            task.run = _delivering(task, task.run, is_on)
        return original(name, task, *args, **kwargs)

    return build_tracer


def _delivering(task: Any, original: Method, is_on: Method) -> Method:
    @wraps(original)
    def run(*args: Any, **kwargs: Any) -> Any:
        task_id = task.request.id  # None where it is called as a function
        if task_id is None or not is_on() or is_within_a_delivery() or not is_recorded():
            return original(*args, **kwargs)
        delivery = Delivery(f"task {task.name}", _id_of(task))
        with delivery.running():
            with delivery.handling():
                result = original(*args, **kwargs)
            delivery.end()
        return result

    setattr(run, _IS_OURS, True)
    return run


def _flush(**_: object) -> None:
    flush()
