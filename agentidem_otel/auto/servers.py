"""Where each web framework and task queue takes its deliveries."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ..taps.patching import Method
from . import asgi, celery, ending, queues, threads, wsgi
from .delivery import current_delivery
from .imports import LazyPatches
from .webhooks import Webhooks


def hook_servers(patches: LazyPatches, is_wanted: Callable[[str], bool]) -> None:
    """A request is met outside the app's middleware, and its handler inside."""

    def is_on() -> bool:  # a patch that another library has wrapped cannot be undone
        return patches.is_on

    webhooks = Webhooks(is_on)
    as_asgi, as_wsgi = partial(asgi.around, webhooks), partial(wsgi.around, webhooks)
    patches.patch("uvicorn.server:Server.shutdown", ending.around_shutdown)
    if is_wanted("starlette"):  # and so FastAPI
        patches.patch("starlette.applications:Starlette.__call__", as_asgi)
        patches.patch("starlette.routing:Router.__call__", _around_async_handler)
    if is_wanted("quart"):
        patches.patch("quart.app:Quart.__call__", as_asgi)
        patches.patch("quart.app:Quart.asgi_app", _around_async_handler)
    if is_wanted("flask"):
        patches.patch("flask.app:Flask.__call__", as_wsgi)
        patches.patch("flask.app:Flask.dispatch_request", _around_handler)
    if is_wanted("django"):
        handlers = "django.core.handlers"
        patches.patch(f"{handlers}.wsgi:WSGIHandler.__call__", as_wsgi)
        patches.patch(f"{handlers}.asgi:ASGIHandler.__call__", as_asgi)
        patches.patch(f"{handlers}.base:BaseHandler._get_response", _around_handler)
        patches.patch(f"{handlers}.base:BaseHandler._get_response_async", _around_async_handler)
    if is_wanted("celery"):
        patches.patch(
            "celery.app.trace:build_tracer", partial(celery.around_build_tracer, is_on=is_on)
        )
        patches.patch("celery.app.base:Celery.send_task", celery.around_send)
    if is_wanted("threads"):
        for each in queues.CLASSES:
            patches.patch(f"{each}._put", queues.around_put)
            patches.patch(f"{each}._get", queues.around_get)
        patches.patch("threading:Thread.start", threads.around_start)
        patches.patch("concurrent.futures.thread:ThreadPoolExecutor.submit", threads.around_submit)


def _around_handler(original: Method) -> Method:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _handling():
            return original(*args, **kwargs)

    return call


def _around_async_handler(original: Method) -> Method:
    async def call(*args: Any, **kwargs: Any) -> Any:
        with _handling():
            return await original(*args, **kwargs)

    return call


def _handling() -> AbstractContextManager[None]:
    delivery = current_delivery.get()
    return delivery.handling() if delivery else nullcontext()
