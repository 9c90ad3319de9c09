"""Moving this process's time of day forward, for a function. `clock.py` does it for a program."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

# While it is moved: by how much, and its first reading since. Both are in nanoseconds.
_moves: list[tuple[int, int]] = []


@contextmanager
def moved_by(seconds: float) -> Iterator[None]:
    """Timeouts and sleeps go by another clock, and so are not cut short."""
    import time_machine

    with ExitStack() as stack:
        with suppress(RuntimeError):  # the user's own test has frozen the clock
            stack.enter_context(time_machine.travel(timedelta(seconds=seconds)))
            _moves.append((round(seconds * 1e9), time.time_ns()))
            stack.callback(_moves.pop)
        yield


def unmoved(reading: int) -> int:
    """What a reading of `time.time_ns` would have been."""
    return reading - sum(size for size, first in _moves if reading >= first)
