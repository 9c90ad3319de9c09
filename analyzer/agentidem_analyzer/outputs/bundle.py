"""Evidence bundles: a report, the spans behind its findings, and a manifest to verify both."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from pydantic import ValidationError

from agentidem_otel import attributes as attr

from ..dialects.contract import text
from ..errors import InputError
from ..files import replacing
from ..model.records import Span
from ..model.report import About, Report, SuiteReport
from . import json as report_json
from .spans import encode_span

MANIFEST, REPORT, SPANS = "manifest.json", "report.json", "spans.jsonl"
_MAX_MANIFEST_BYTES = 1 << 20


class _Entry(msgspec.Struct):
    size: int
    sha256: str


class _Manifest(msgspec.Struct):
    schema_version: int
    files: dict[str, _Entry]
    about: dict[str, Any] | None = None


def check_destination(folder: Path) -> None:
    """A bundle may replace an earlier bundle, but no other file."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"cannot make the bundle {folder}: it is a file")
    if any((folder / name).exists() for name in (MANIFEST, REPORT, SPANS)):
        try:
            _manifest(folder)
        except InputError:
            raise InputError(
                f"cannot make the bundle {folder}: it would replace files that are not a bundle's"
            ) from None


def write_bundle(folder: Path, report: Report | SuiteReport, spans: Iterable[Span]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    wanted = _RelevantSpans(report)
    with replacing(folder / SPANS) as file:
        file.writelines(encode_span(span) for span in spans if span in wanted)
    with replacing(folder / REPORT) as file:
        file.writelines(report_json.pieces(report))
    files = {name: _measure(folder / name) for name in (REPORT, SPANS)}
    about = report.about if isinstance(report, Report) else None
    manifest = _Manifest(schema_version=1, files=files, about=about.model_dump() if about else None)
    with replacing(folder / MANIFEST) as file:
        file.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


class _RelevantSpans:
    """The spans that a bundle keeps, so that its findings can be reproduced from it.

    Those are the findings' own spans, every attempt at the same writes, the rest of their
    invocations and ledgers, and the traces that an invariant's message is about.
    """

    def __init__(self, report: Report | SuiteReport) -> None:
        findings = report.findings
        self._traces = {trace for each in report.invariants for trace in each.trace_ids}
        records = [record for finding in findings for record in finding.operations]
        self._spans = {(record.trace_id, record.span_id) for record in records}
        # A tool call may be several spans, and its arguments on any of them.
        self._traces |= {record.trace_id for record in records if record.layer}
        self._writes = {
            (f.run_id or "", f.operation, f.identity_hash) for f in findings if f.identity_hash
        }
        self._invocations = {r.invocation_id for r in records} | {f.invocation_id for f in findings}
        self._ledgers = {finding.ledger_id for finding in findings}

    def __contains__(self, span: Span) -> bool:
        def value(name: str) -> str:
            return text(span.attributes.get(name))

        return (
            (span.trace_id, span.span_id) in self._spans
            or (span.trace_id, span.parent_id) in self._spans  # such as a write's client span
            or (value(attr.RUN_ID), value(attr.NAME), value(attr.IDENTITY_HASH)) in self._writes
            or value(attr.INVOCATION_ID) in self._invocations
            or span.trace_id in self._traces
            or value(attr.LEDGER_ID) in self._ledgers
        )


def _measure(path: Path) -> _Entry:
    with path.open("rb") as file:
        return _Entry(
            size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest()
        )


def _manifest(folder: Path) -> _Manifest:
    path = folder / MANIFEST
    if not folder.exists():
        raise InputError(f"{folder}: there is no such file or folder")
    if not path.is_file():
        raise InputError(f"{path} is missing, so {folder} is not a bundle")
    if path.stat().st_size > _MAX_MANIFEST_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 MiB")
    try:
        manifest = msgspec.convert(json.loads(path.read_bytes()), _Manifest)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a bundle's manifest: {error}") from None
    if manifest.schema_version != 1:
        raise InputError(f"{path} has version {manifest.schema_version}; upgrade agentidem-otel")
    if manifest.files.keys() != {REPORT, SPANS}:
        raise InputError(f"{path} has been changed: it must list {REPORT} and {SPANS}")
    return manifest


def read_bundle(folder: Path) -> Report | SuiteReport:
    """The bundle's report, once every file has been verified."""
    manifest = _manifest(folder)
    for name, entry in manifest.files.items():
        path = folder / name
        if not path.is_file():
            raise InputError(f"{path} is missing from the bundle")
        if path.stat().st_size != entry.size or _measure(path) != entry:
            raise InputError(f"{path} has been changed: its size or SHA-256 is not the manifest's")
    report = report_json.read(folder / REPORT)
    if isinstance(report, report_json.Suites):
        raise InputError(f"{folder / REPORT} is not a report: it holds several")
    if isinstance(report, Report) and manifest.about:
        try:
            report.about = About.model_validate(manifest.about)
        except ValidationError:
            raise InputError(f"{folder / MANIFEST} has been changed: its about is wrong") from None
    return report
