"""The hook of http_client."""

from typing import Any


def install(library: Any) -> None:
    """Nothing is hooked."""
