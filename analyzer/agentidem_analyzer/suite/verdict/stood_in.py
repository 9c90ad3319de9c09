"""What follows for a verdict where the stand-in has answered in a service's place."""

from collections.abc import Iterator
from itertools import pairwise

from ...checks.findings import finding
from ...model.report import Effects, Finding
from ...world.witness import StoodIn

_ASSUMED = {
    "service": "It is taken to treat keys and look-ups as the real service does.",
    "echo": (
        "It gave back what it was sent, with a new id, and the real service is taken to make "
        "something of each write as well."
    ),
    "moto": "That was moto, which is taken to behave as AWS does.",
    "mail": "It accepted every mail, and the real server is taken to deliver each one.",
}
_AFTER_A_GUESS = (
    "That is not certain: the stand-in could only guess at an answer that came before the repeat. "
    "A sandbox would settle it."
)
_BY_THE_MODEL = (
    "In this run the stand-in's model repeated a tool call after an error, as real ones may."
)


def assumptions(stood_in: StoodIn) -> Iterator[str]:
    for name, by in stood_in.services:
        if by == "tape":
            yield "The services and the model still answer as on the tape. Delete it to check that."
        else:
            yield f"The stand-in answered for {name}. {_ASSUMED[by]} To check that, give --sandbox."
    if stood_in.guesses:
        yield (
            "The agent would act on its service's answers as it did on the stand-in's, some of "
            "which were guesses. To check that, give --sandbox."
        )


def with_the_models_part(found: Finding, stood_in: StoodIn) -> Finding:
    """Or else the reader would look for a retry in the agent's code, which may have none."""
    if stood_in.repeated_a_call and found.code in ("duplicate_write", "possible_duplicate_write"):
        return found.model_copy(update={"message": f"{found.message} {_BY_THE_MODEL}"})
    return found


def with_doubts(findings: list[Finding], stood_in: StoodIn) -> list[Finding]:
    """A true answer might have kept the agent from its repeat."""
    return [_lowered(x) if _follows_a_guess(x, stood_in.guesses) else x for x in findings]


def _follows_a_guess(found: Finding, guesses: tuple[int, ...]) -> bool:
    if found.code != "duplicate_write" or not guesses:
        return False
    made = [each for each in found.operations if each.effect in ("first", "again")]
    pairs = pairwise(sorted(made, key=lambda each: each.start_us))
    return all(any(one.start_us < at <= again.end_us for at in guesses) for one, again in pairs)


def _lowered(found: Finding) -> Finding:
    doubt = finding("possible_duplicate_write", f"{found.message} {_AFTER_A_GUESS}")
    operations = [
        each.model_copy(update={"effect": "possible"}) if each.effect == "again" else each
        for each in found.operations
    ]
    return found.model_copy(
        update={
            "code": doubt.code,
            "severity": doubt.severity,
            "message": doubt.message,
            "effects": found.effects and Effects(least=1, most=found.effects.most),
            "operations": operations,
        }
    )
