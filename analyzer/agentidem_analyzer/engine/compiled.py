"""Whether the compiled module is in use. It only ever saves time.

`decoding` has it pack spans into rows, and `sifting` has it set aside the plain groups of those.
"""

import os
from importlib import import_module

from ..errors import AgentidemError

SWITCH_OFF = "AGENTIDEM_PURE_PYTHON"
HOW_TO_BUILD = "install agentidem-otel again where cargo, Rust's build tool, is on PATH"


def is_switched_off() -> bool:
    return os.environ.get(SWITCH_OFF, "").strip().lower() not in ("", "0", "false", "no")


def is_available() -> bool:
    """Whether the module was built for this installation, and is not switched off."""
    if is_switched_off():
        return False
    try:
        import_module("agentidem_analyzer._compiled")
    except ImportError:
        return False
    return True


def require() -> None:
    """Every process of a job must be able to read the rows that the others pack."""
    if not is_available():
        raise AgentidemError(
            f"a worker lacks the compiled module. Install it there too, or set {SWITCH_OFF}=1 here"
        )
