"""Did a write take effect? Clients are recognised by name, never imported."""

from .classes import can_mean_lost_reply
from .rules import (
    ExceptionTypes,
    Outcome,
    chain,
    outcome_of_commit_error,
    outcome_of_error,
    outcome_of_result,
)
from .signs import NEVER_RAN

__all__ = [
    "NEVER_RAN",
    "ExceptionTypes",
    "Outcome",
    "can_mean_lost_reply",
    "chain",
    "outcome_of_commit_error",
    "outcome_of_error",
    "outcome_of_result",
]
