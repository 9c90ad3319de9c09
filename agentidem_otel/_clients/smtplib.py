"""The hook of smtplib."""

from typing import Any


def install(library: Any) -> None:
    """Nothing is hooked."""
