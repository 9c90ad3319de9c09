"""Where each web framework and task queue takes its deliveries."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..taps.patching import Method
from . import asgi, celery, threads, wsgi
from .delivery import current_delivery
from .imports import LazyPatches
from .webhooks import Webhooks


def hook_servers(patches: LazyPatches, is_wanted: Callable[[str], bool]) -> None:
    webhooks = Webhooks()
    if is_wanted("starlette"):  # and FastAPI. The router is inside every middleware.
        patches.patch("starlette.routing:Router.__call__", partial(asgi.around, webhooks))
    if is_wanted("quart"):
        patches.patch("quart.app:Quart.asgi_app", partial(asgi.around, webhooks))
    if is_wanted("flask"):
        patches.patch("flask.app:Flask.__call__", partial(wsgi.around, webhooks))
        patches.patch("flask.app:Flask.dispatch_request", _opening)
    if is_wanted("django"):
        handlers = "django.core.handlers"
        patches.patch(f"{handlers}.wsgi:WSGIHandler.__call__", partial(wsgi.around, webhooks))
        patches.patch(
            f"{handlers}.asgi:ASGIHandler.__call__", partial(asgi.around, webhooks, opens=False)
        )
        patches.patch(f"{handlers}.base:BaseHandler._get_response", _opening)
        patches.patch(f"{handlers}.base:BaseHandler._get_response_async", _opening_async)
    if is_wanted("celery"):
        patches.patch(
            "celery.app.trace:build_tracer",
            partial(celery.around_build_tracer, is_on=lambda: patches.is_on),
        )
    if is_wanted("threads"):
        patches.patch("threading:Thread.start", threads.around_start)
        patches.patch("concurrent.futures.thread:ThreadPoolExecutor.submit", threads.around_submit)


def _opening(original: Method) -> Method:
    def call(*args: Any, **kwargs: Any) -> Any:
        if delivery := current_delivery.get():
            delivery.open()
        return original(*args, **kwargs)

    return call


def _opening_async(original: Method) -> Method:
    async def call(*args: Any, **kwargs: Any) -> Any:
        if delivery := current_delivery.get():
            delivery.open()
        return await original(*args, **kwargs)

    return call
