"""Turn an agent's reads and writes into OpenTelemetry spans."""

from typing import TYPE_CHECKING

from ._lazy import lazy_exports

if TYPE_CHECKING:
    from ._attempt import annotate
    from ._configure import configure
    from ._decorators import read, write
    from ._errors import IdentityResolutionError, InjectedFaultError, WriteInProbeError
    from ._evidence import probing, record_approval, record_probe
    from ._invocation import invocation
    from ._sampler import KeepOperationsSampler
    from .faults.case import FaultCase
    from .faults.processor import FaultInjectingSpanProcessor
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "FaultCase": ".faults.case",
            "FaultInjectingSpanProcessor": ".faults.processor",
            "IdentityResolutionError": "._errors",
            "InjectedFaultError": "._errors",
            "KeepOperationsSampler": "._sampler",
            "WriteInProbeError": "._errors",
            "annotate": "._attempt",
            "configure": "._configure",
            "invocation": "._invocation",
            "probing": "._evidence",
            "read": "._decorators",
            "record_approval": "._evidence",
            "record_probe": "._evidence",
            "write": "._decorators",
        },
    )

__all__ = [
    "FaultCase",
    "FaultInjectingSpanProcessor",
    "IdentityResolutionError",
    "InjectedFaultError",
    "KeepOperationsSampler",
    "WriteInProbeError",
    "annotate",
    "configure",
    "invocation",
    "probing",
    "read",
    "record_approval",
    "record_probe",
    "write",
]
