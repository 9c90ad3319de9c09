"""A crash between the write and the mark leaves the work looking undone."""

from .world import claim, marks, send_receipt

SCENARIO, CAUSE, DEPTH = "crash_after_write", "redelivery", 1


def broken() -> None:
    if "pay_1" not in marks:
        send_receipt("pay_1")
        marks.add("pay_1")


def fixed() -> None:
    """Claiming first trades a second receipt for, at worst, none."""
    if claim("pay_1"):
        send_receipt("pay_1")
