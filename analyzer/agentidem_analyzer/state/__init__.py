"""What `--state` remembers between runs. It holds no rule: the engine's stages judge its groups.

    files, queries   what is new in the input, as batches
    groups, ledgers  what the batches have added up to, judged again wherever one touches it
    findings         which findings are new or have grown, and which must still wait
    state            one reading, from the input to a report

A batch is saved in the same transaction as how far its input has been read.
"""

from .state import State, open_state, stored_report

__all__ = ["State", "open_state", "stored_report"]
