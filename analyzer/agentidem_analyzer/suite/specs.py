"""A run's faults, as a report describes them."""

from dataclasses import asdict

from ..report import Case
from .trial import Trial


def case_of(trial: Trial) -> Case:
    if not trial.faults:
        return Case(scenario="baseline")
    return Case(**asdict(trial.faults[0]), error=trial.error)
