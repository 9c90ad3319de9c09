"""The last look at a report before anyone is given it.

Our own spans were masked as they were made. But a report also quotes other instrumentations' spans,
old journals, invariants' messages and the items of `--effects`.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeVar

from pydantic import BaseModel

from agentidem_otel.contract.masking import mask, mask_prose, mask_text
from agentidem_otel.contract.masking.stand_ins import shown_id
from agentidem_otel.contract.masking.values import carried

from .report import Finding, Held, InvariantResult

M = TypeVar("M", bound=BaseModel)
_Mask = Callable[[Any], Any]

_IDS = ("identity", "idempotency_key", "effect_id", "delivery_id")
# As `checks.findings.label` cuts an identity.
_IN_A_MESSAGE = 119


def without_secrets(model: M) -> M:
    """The report or its part: the same object, unless it holds a secret."""
    # Most texts recur. Nothing is kept for the next call, which may know more secrets.
    as_id, as_quote, as_prose = map(lru_cache(maxsize=256), (shown_id, mask_text, mask_prose))

    def as_model(part: Any) -> Any:
        changes: dict[str, Any] = {}
        fields = vars(part)
        for name, masked in masks_of(part.__class__):
            if (value := fields[name]) and (shown := masked(value)) != value:
                changes[name] = shown
        if changes and isinstance(part, Finding):
            changes["message"] = as_prose(_with_ids_as_shown(part.message, part))
        return part.model_copy(update=changes) if changes else part

    @cache
    def masks_of(cls: Any) -> list[tuple[str, _Mask]]:
        masks: dict[tuple[str, ...], _Mask] = {
            _IDS: as_id,
            ("name", "operation", "request", "error", "destination"): as_quote,
            ("message", "fix", "settled_by"): as_quote if cls is InvariantResult else as_prose,
            ("notes", "assumptions", "not_covered", "inputs", "options"): _each(as_prose),
            ("arguments", "result"): _as_captured,
            ("baseline", "about"): _each(as_quote) if cls is Held else as_model,
            ("here",): _each(as_quote),
            ("held",): as_model,
            ("writes",): _each(as_model),
            ("guarantees",): lambda by_name: {as_quote(k): v for k, v in by_name.items()},
            ("findings", "invariants", "operations", "requests", "results"): _each(as_model),
        }
        known = cls.model_fields
        return [(x, masked) for names, masked in masks.items() for x in names if x in known]

    return as_model(model)  # type: ignore[no-any-return]


def _each(masked: _Mask) -> _Mask:
    return lambda items: list(map(masked, items))


def _as_captured(value: Any) -> Any:
    """JSON was masked as it was read, but a worker may not know what this process has sent."""
    return mask(value) if isinstance(value, str) or carried.additions else value


def _with_ids_as_shown(message: str, finding: Finding) -> str:
    ids = (getattr(each, name) for each in finding.operations for name in _IDS)
    for text in filter(None, dict.fromkeys([finding.identity, *ids])):
        if (shown := shown_id(text)) != text:
            message = message.replace(text, shown).replace(text[:_IN_A_MESSAGE], shown)
    return message
