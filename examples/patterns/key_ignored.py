"""A key helps only where the service honours it. The write's effect_id shows when not."""

from .world import claim, send_text

SCENARIO, CAUSE, DEPTH = "lost_acknowledgement", "key_ignored", 1


def broken() -> None:
    try:
        send_text("pay_1", key="text-pay_1")
    except TimeoutError:
        send_text("pay_1", key="text-pay_1")


def fixed() -> None:
    """With no help from the service, claim the work first, and never retry a timeout."""
    if claim("pay_1"):
        send_text("pay_1", key="text-pay_1")
