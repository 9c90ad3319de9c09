"""Each run of a Celery task as a delivery. A retry and a redelivery keep the task's id."""

from functools import wraps
from typing import Any

from ..export.configure import flush
from ..taps.patching import Method
from .delivery import Delivery, is_recorded, is_within_a_delivery

_IS_OURS = "_agentidem_delivers"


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
        delivery = Delivery(f"task {task.name}", str(task_id))
        with delivery.running():
            with delivery.handling():
                result = original(*args, **kwargs)
            delivery.end()
        return result

    setattr(run, _IS_OURS, True)
    return run


def _flush(**_: object) -> None:
    flush()
