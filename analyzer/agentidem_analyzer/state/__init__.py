"""What `--state` remembers between runs. It holds no rule: the engine's stages judge its groups.

    reading, files, queries  what is new in the input, as batches
    cursors, tail, rotation  knowing a file again, reading on in it, and finding where it went
    groups, ledgers          what the batches add up to, judged again wherever one touches it
    judging, drafts, helper  one group's rows, and judging new ones ahead on another core
    layouts, version1        reading the groups that another release has stored
    findings                 which findings are new or have grown, and which must still wait
    retractions              what is said of one that later spans overturn
    state, reports           the order of all that, and what comes of it

A batch is saved in the same transaction as how far its input has been read.
"""

from .reports import blind_spots, report_of_news, stored_report
from .state import State, open_state

__all__ = ["State", "blind_spots", "open_state", "report_of_news", "stored_report"]
