"""Patching a library once the app imports it, so that one which it does not use is never loaded."""

from collections.abc import Callable
from functools import reduce
from types import ModuleType
from typing import Any

import wrapt

from ..contract.errors import describe
from ..recording.unseen import note_unseen
from ..taps.patching import Method, Patches


class LazyPatches:
    def __init__(self) -> None:
        self.is_on = True
        self._patches = Patches()

    def patch(self, place: str, make: Callable[[Method], Method]) -> None:
        """Put `make(original)` in a place such as "flask.app:Flask.wsgi_app"."""
        module_name, _, path = place.partition(":")
        *owners, name = path.split(".")

        def install(module: ModuleType) -> None:
            if self.is_on:
                try:
                    owner: Any = reduce(getattr, owners, module)
                    self._patches.patch(owner, name, make)
                except Exception as error:
                    note_no_hook(module_name, error)

        wrapt.register_post_import_hook(install, module_name)

    def undo_all(self) -> None:
        self.is_on = False
        self._patches.undo_all()


def note_no_hook(library: str, error: Exception) -> None:
    note_unseen(f"the hook for {library}", describe(error), "going without %s")
