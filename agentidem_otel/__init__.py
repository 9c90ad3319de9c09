"""Turn an agent's reads and writes into OpenTelemetry spans."""

from typing import TYPE_CHECKING

from .internal.lazy import lazy_exports

if TYPE_CHECKING:
    from ._attempt import annotate
    from ._clients import instrument_clients, uninstrument_clients
    from ._decorators import read, write
    from ._export.configure import configure
    from ._export.sampler import KeepOperationsSampler
    from ._invocation import invocation
    from ._probes import probing, record_approval, record_probe
    from ._transaction import transaction
    from .faults.case import FaultCase
    from .faults.processor import FaultInjectingSpanProcessor
    from .internal.errors import IdentityResolutionError, InjectedFaultError, WriteInProbeError
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "FaultCase": ".faults.case",
            "FaultInjectingSpanProcessor": ".faults.processor",
            "IdentityResolutionError": ".internal.errors",
            "InjectedFaultError": ".internal.errors",
            "KeepOperationsSampler": "._export.sampler",
            "WriteInProbeError": ".internal.errors",
            "annotate": "._attempt",
            "configure": "._export.configure",
            "instrument_clients": "._clients",
            "invocation": "._invocation",
            "probing": "._probes",
            "read": "._decorators",
            "record_approval": "._probes",
            "record_probe": "._probes",
            "transaction": "._transaction",
            "uninstrument_clients": "._clients",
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
    "instrument_clients",
    "invocation",
    "probing",
    "read",
    "record_approval",
    "record_probe",
    "transaction",
    "uninstrument_clients",
    "write",
]
