"""Did a write take effect? Clients are recognised by name, never imported."""

from .classes import can_mean_lost_reply
from .origin import app_frame, app_frames, library_call
from .requests import SentRequests
from .rpc import JSON_RPC_REFUSALS
from .rules import (
    ExceptionTypes,
    Outcome,
    chain,
    outcome_of_commit_error,
    outcome_of_error,
    outcome_of_result,
    outcome_of_status,
)
from .signs import NEVER_RAN

__all__ = [
    "JSON_RPC_REFUSALS",
    "NEVER_RAN",
    "ExceptionTypes",
    "Outcome",
    "SentRequests",
    "app_frame",
    "app_frames",
    "can_mean_lost_reply",
    "chain",
    "library_call",
    "outcome_of_commit_error",
    "outcome_of_error",
    "outcome_of_result",
    "outcome_of_status",
]
