"""The inputs and options of one analysis, checked, and the two ways to run it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from agentidem_otel.catalogue.config import ConfigError, load_columns, load_list, load_rules
from agentidem_otel.catalogue.own import load_catalogue

from .durations import Duration, microseconds, optional_microseconds, spell
from .engine import dispatch
from .engine.job import Job
from .engine.progress import Progress
from .errors import InputError
from .invariants.evaluation import Check, Invariant, as_invariants
from .model.masking import without_secrets
from .model.records import Settings, Span
from .model.report import Finding, Report
from .readers.sources.files import InputFile, Query
from .readers.sources.jaeger import Jaeger, jaeger_address
from .readers.sources.paged import Langfuse, Phoenix
from .readers.sources.sdk import from_sdk

if TYPE_CHECKING:
    from .state import State

_MAX_INPUTS_NAMED = 100
_GRACE_WITH_STATE = "5m"
_RETAIN = "30d"
# A state subtracts these from the present, and keeps no time before 1970.
_FOR_EVER = microseconds("18250d", "fifty years")


class Analysis:
    """`api.analyze` describes the arguments."""

    def __init__(
        self,
        inputs: Iterable[Any],
        *,
        write: Iterable[str],
        read: Iterable[str],
        harmless: Iterable[str],
        config: str | os.PathLike[str] | None,
        invariants: Iterable[Invariant | Check],
        scope: str,
        window: Duration | None,
        service: Iterable[str],
        trust_keys: Iterable[str],
        key_lifetime: Duration | None,
        require_sealed: bool,
        grace: Duration | None,
        attributes: Iterable[str],
        jaeger_ui: str | None,
    ) -> None:
        if scope not in ("global", "trace"):
            raise InputError(f"scope is 'global' or 'trace', not {scope!r}")
        write, read, harmless, attributes, service, trust_keys = (
            _listed(each) for each in (write, read, harmless, attributes, service, trust_keys)
        )
        try:
            rules = load_rules(write=write, read=read, config=config)
            catalogue = load_catalogue(config, service=service, trust_keys=trust_keys)
            harmless_names = {*load_list(config, "harmless"), *harmless}
            self.columns = load_columns(config)
        except ConfigError as error:
            raise InputError(str(error)) from None
        settings = Settings(
            given_key_lifetime=optional_microseconds(key_lifetime, "key lifetime"),
            catalogue=catalogue,
            harmless=tuple(sorted(harmless_names)),
            window=optional_microseconds(window, "window"),
            per_trace=scope == "trace",
            require_sealed=require_sealed,
            grace=microseconds(0 if grace is None else grace, "grace"),
        )
        self._job = Job(
            settings=settings,
            invariants=as_invariants(invariants),
            tool_rules=rules,
            attributes=tuple(attributes),
        )
        self._grace = grace
        self.prefilter = self._job.prefilter
        self.has_rules = bool(write or config or attributes)
        self.inputs, self._spans = _sort_inputs(inputs)
        jaeger_ui = jaeger_ui or next((x.url for x in self.inputs if isinstance(x, Jaeger)), None)
        self._jaeger_ui = jaeger_ui and jaeger_address(jaeger_ui)
        self._options: dict[str, list[str]] = {
            "write": list(write),
            "read": list(read),
            "harmless": list(harmless),
            "config": [] if config is None else [os.fsdecode(config)],
            "invariants": [each.name for each in self._job.invariants],
            "scope": [scope] * settings.per_trace,
            "window": [spell(settings.window)] if settings.window is not None else [],
            "service": list(service),
            "trust-keys": list(trust_keys),
            "key-lifetime": [spell(settings.key_lifetime)] * (key_lifetime is not None),
            "require-sealed": [""] * require_sealed,
            "grace": [spell(settings.grace)] if settings.grace else [],
            "attribute": list(attributes),
        }

    def of_all(
        self,
        files: list[InputFile],
        *,
        jobs: int | None,
        scheduler: str | None,
        progress: Progress | None,
    ) -> Report:
        """Read all of the inputs, opened as `files`, and remember nothing."""
        if jobs is not None and jobs < 1:
            raise InputError(f"jobs is at least 1, not {jobs}")
        report = dispatch.run(
            self._job, files, self._spans, jobs=jobs, scheduler=scheduler, progress=progress
        )
        return self._described(report, [file.name for file in files])

    @contextmanager
    def of_news(
        self,
        path: Path,
        retain: Duration | None,
        accepted: Mapping[str, object] | None = None,
        is_accepted: Callable[[Finding], bool] = lambda _: False,
        jobs: int | None = None,
    ) -> Iterator[Report]:
        """Read what is new. Unless the block ends well, the next run reports the same again."""
        from .state import report_of_news

        with self.state(path, retain, accepted) as state:
            reading = state.read(self.inputs, self._spans, self.columns, jobs=jobs)
            if reading.errors:
                raise reading.errors[0]
            news, retracted = state.findings.news(), state.findings.retractions()
            self._options["state"] = [os.fsdecode(path)]
            report = report_of_news(state, news, retracted, reading)
            yield self._described(report, reading.inputs)
            with state.transaction():
                counted = [each for each in news if not is_accepted(without_secrets(each.finding))]
                state.findings.mark_as_told(news, counted)
                state.findings.mark_as_retracted(retracted)

    @contextmanager
    def state(
        self, path: Path, retain: Duration | None, accepted: Mapping[str, object] | None
    ) -> Iterator[State]:
        from .state import open_state

        grace = microseconds(_GRACE_WITH_STATE if self._grace is None else self._grace, "grace")
        kept = microseconds(_RETAIN if retain is None else retain, "retain")
        if not kept:
            raise InputError("retain is more than 0, or nothing would be remembered")
        grace, kept = min(grace, _FOR_EVER), min(kept, _FOR_EVER)
        with open_state(path, self._job, grace=grace, retain=kept) as state:
            with state.transaction():
                state.findings.note_accepted(accepted or {})
            yield state

    def with_links(self, finding: Finding) -> Finding:
        if not (address := self._jaeger_ui):
            return finding
        links = {each: f"{address}/trace/{quote(each, safe='')}" for each in finding.all_trace_ids}
        last = finding.operations[-1].trace_id if finding.operations else finding.trace_id
        changes = {"link": links.get(last or ""), "links": list(links.values())}
        return finding.model_copy(update=changes)

    def _described(self, report: Report, inputs: list[str]) -> Report:
        given = ((name, value) for name, values in self._options.items() for value in values)
        about = {
            "inputs": inputs[:_MAX_INPUTS_NAMED],
            "input_count": len(inputs),
            "options": [f"--{k} {v and shlex.quote(v)}".strip() for k, v in given],
        }
        changes: dict[str, Any] = {"about": report.about and report.about.model_copy(update=about)}
        changes["findings"] = list(map(self.with_links, report.findings))
        return without_secrets(report.model_copy(update=changes))


def _listed(given: Iterable[str]) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{name}={value}" for name, value in given.items()]
    return [given] if isinstance(given, str) else list(given)


def _sort_inputs(inputs: Iterable[Any]) -> tuple[list[str | InputFile | Query], list[Span]]:
    names: list[str | InputFile | Query] = []
    spans: list[Span] = []
    for each in inputs:
        if isinstance(each, str | os.PathLike):
            names.append(os.fsdecode(each))
        elif isinstance(each, InputFile | Jaeger | Phoenix | Langfuse):
            names.append(each)
        elif hasattr(each, "get_span_context"):
            spans.append(from_sdk(each))
        elif isinstance(each, Iterable) and not isinstance(each, bytes | dict):
            more_names, more_spans = _sort_inputs(each)
            names += more_names
            spans += more_spans
        else:
            raise InputError(f"analyze takes paths or finished spans, not {type(each).__name__}")
    return names, spans
