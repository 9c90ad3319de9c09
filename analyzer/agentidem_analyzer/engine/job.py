"""What every task of an analysis is given, and the small result that it hands back."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.rules import ToolRule
from agentidem_otel.channels.rules import RequestRules

from ..checks.totals import Totals
from ..dialects import client_spans, context
from ..errors import InputError
from ..invariants.evaluation import Invariant, Tally
from ..model.merging import Mergeable
from ..model.records import Settings
from ..readers.formats.jaeger_json import WARNINGS
from ..readers.read_state import Prefilter, ReadState
from ..readers.sources.files import InputFile
from .rows import ONE_FOR_EACH_GROUP

_MARKERS = (attr.PREFIX.encode(), *client_spans.MARKERS, *context.MARKERS, WARNINGS.encode())


@dataclass(frozen=True, kw_only=True)
class Job:
    settings: Settings = field(default_factory=Settings)
    invariants: tuple[Invariant, ...] = ()
    tool_rules: Mapping[str, ToolRule] = field(default_factory=dict)
    # Those of `--attribute`, which findings are to carry.
    attributes: tuple[str, ...] = ()
    partitions: int = 1
    # Whether its tasks use the compiled module.
    compiled: bool = False

    @cached_property
    def plans(self) -> dict[bytes, Any]:
        """By sort: the `units.Plan` that a task in this process has made, for the later ones."""
        return {}

    @property
    def needs_histories(self) -> bool:
        """Whether some invariant has to see every record, however plain."""
        return not all(each.only_counts_repeats for each in self.invariants)

    @property
    def packs_all(self) -> bool:
        """Whether the compiled module may set aside calls that it cannot read by itself."""
        return self.compiled and self.partitions != ONE_FOR_EACH_GROUP and not self.needs_histories

    @property
    def keeps_reads(self) -> bool:
        """Otherwise a read matters only for the count of its invocation."""
        return self.needs_histories or bool(self.tool_rules)

    @property
    def keeps_parents(self) -> bool:
        """Whether the place of every span in its trace may matter."""
        return bool(self.tool_rules or self.attributes)

    @property
    def request_rules(self) -> RequestRules:
        return RequestRules(self.tool_rules, self.settings.catalogue)

    @property
    def prefilter(self) -> Prefilter:
        """By default: our own spans, and those that could show a resend, a user or a loss.

        `--grace` goes by the times of all spans, and any span can lie between two tool spans.
        """
        needs_all = self.settings.grace or self.tool_rules or self.attributes
        if needs_all:
            return Prefilter(None)
        return Prefilter(_MARKERS, client_spans.patterns(self.settings.catalogue))

    def pickled(self) -> bytes:
        """With its invariants' own code, for a process that cannot import their module."""
        import cloudpickle

        modules = {inspect.getmodule(invariant.check) for invariant in self.invariants}
        importable = ("agentidem_analyzer", "__main__")  # cloudpickle deals with __main__ itself
        users = [each for each in modules if each and not each.__name__.startswith(importable)]
        for module in users:
            cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(self)  # type: ignore[no-any-return]
        except Exception as error:
            raise InputError(
                f"an invariant cannot be sent to another process ({error}); use --jobs 1"
            ) from None
        finally:
            for module in users:
                cloudpickle.unregister_pickle_by_value(module)


@dataclass
class Summary(Mergeable):
    """All that a task returns besides rows. Summaries merge to the same whole in any order."""

    totals: Totals = field(default_factory=Totals)
    # For each split that was read: its file, its place in that file, and how the reading went.
    splits_read: list[tuple[InputFile, int, ReadState]] = field(default_factory=list)
    # By the invariant's position in the job.
    tallies: dict[int, Tally] = field(default_factory=dict)
