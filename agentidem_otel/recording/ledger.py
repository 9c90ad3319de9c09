"""A running count of writes, so that whole traces lost on the way show as gaps."""

import itertools
import os

from .. import attributes as attr

# Drawn ahead, since each draw lets go of the GIL. By process, since a server may fork unseen.
_drawn: dict[int, list[str]] = {}


def new_id() -> str:
    """Not from `random`, which an agent may seed."""
    try:
        return _drawn[os.getpid()].pop()
    except LookupError:
        first, *others = os.urandom(8 * 64).hex(" ", 8).split()
        _drawn.clear()
        _drawn[os.getpid()] = others
        return first


class Ledger:
    def __init__(self) -> None:
        # Further attributes for each write.
        self.labels: dict[str, object] = {}
        self.restart()

    def restart(self) -> None:
        self.id = new_id()
        self._sequence = itertools.count()

    def enter(self, attributes: dict[str, object]) -> None:
        attributes[attr.LEDGER_ID] = self.id
        attributes[attr.LEDGER_SEQUENCE] = next(self._sequence)
        if self.labels:
            attributes.update(self.labels)


process_ledger = Ledger()
