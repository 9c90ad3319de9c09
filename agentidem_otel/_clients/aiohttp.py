"""The hook of aiohttp."""

from typing import Any


def install(library: Any) -> None:
    """Nothing is hooked."""
