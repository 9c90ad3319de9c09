"""The invariant of the `at_most_once` row."""

from agentidem_analyzer import at_most_once

one_refund = at_most_once("refund")
