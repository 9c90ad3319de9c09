"""A run's faults as text: `lost_acknowledgement@refund+late_commit@refund:2`."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from urllib.parse import quote, unquote

from agentidem_otel.faults.case import FaultCase

from ..errors import InputError
from ..model import Record
from ..report import Case, Fault
from .trial import Trial

BASELINE = "baseline"

_FAULT = re.compile(r"(\w+)(?:@(?:index=(\d{1,9})|(.+?)(?::(\d{1,9}))?))?")


def spec_of(trial: Trial) -> str:
    parts = [_fault_spec(fault) for fault in trial.faults]
    return "+".join(parts + [f"error={trial.error}"] * bool(trial.error)) or BASELINE


def _fault_spec(fault: FaultCase) -> str:
    if fault.operation_index is not None and fault.occurrence is None:
        return f"{fault.scenario}@index={fault.operation_index}"
    if fault.operation_name is None:
        return fault.scenario
    call = f":{fault.occurrence}" if (fault.occurrence or 1) > 1 else ""
    return f"{fault.scenario}@{quote(fault.operation_name)}{call}"


def parse_spec(spec: str) -> Trial:
    faults, error = [], None
    for part in (each.strip() for each in spec.split("+")):
        if part.startswith("error="):
            error = part.removeprefix("error=")
        elif part != BASELINE:
            faults.append(_parse_fault(part, spec))
    return Trial(tuple(faults), error)


def _parse_fault(part: str, spec: str) -> FaultCase:
    try:
        if not (found := _FAULT.fullmatch(part)):
            raise ValueError("a fault is SCENARIO, SCENARIO@OPERATION or SCENARIO@OPERATION:CALL")
        scenario, index, name, call = found.groups()
        if name:
            return FaultCase(scenario, operation_name=unquote(name), occurrence=int(call or 1))
        return FaultCase(scenario, int(index) if index else None)
    except ValueError as error:
        raise InputError(f"the case {spec!r}: {error}") from None


def case_of(trial: Trial, operations: Iterable[Record] = ()) -> Case:
    faults = [Fault(**asdict(fault)) for fault in trial.faults]
    hit = next((o for o in operations if faults and o.fault == faults[0].scenario), None)
    if hit and faults[0].operation_index is None:  # it was aimed by name alone
        faults[0].operation_index, faults[0].operation_name = hit.index, hit.name
    first = dict(faults[0]) if faults else {"scenario": BASELINE}
    return Case(**first, faults=faults, error=trial.error, spec=spec_of(trial))
