"""Why a run could not give a verdict. The command prints these and exits 2."""


class AgentidemError(Exception):
    """The base of every error that the analyzer raises on purpose."""


class InputError(AgentidemError, ValueError):
    """A file, target or option cannot be used."""


class NothingThere(InputError):
    """A folder, a glob or a query has no spans, which may only be so for now."""


class StateError(AgentidemError):
    """The state file cannot be read or saved just now. It still holds all that it held."""


class BaselineError(AgentidemError):
    """The agent fails or hangs with no fault injected, so faults would prove nothing."""


class ProgramFailed(AgentidemError):
    """Another program did not do its part. The message has several lines, and quotes its output."""


class CommandBaselineError(BaselineError, ProgramFailed):
    """The agent is a command."""
