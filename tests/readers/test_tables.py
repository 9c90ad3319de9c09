"""Stores as files: CSV, Parquet and JSON rows, whole, in pages, and after a spreadsheet."""

import csv
import gzip
import io
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest

from agentidem_analyzer import InputError, analyze
from agentidem_analyzer.engine import dispatch
from agentidem_analyzer.readers.framing import tasks
from dialects.samples import PRODUCERS, RULE
from support import analyze_bytes, batch, codes, command, judge, op, span

PHOENIX = (PRODUCERS / "phoenix-vercel-ai-7/twice.csv").read_text()
COLUMNS = """
[columns]
span_id = "Call"
start = "When"
tool = "Function"
arguments = "Given"
status = "Outcome"
"""


def report_on(data, **options):
    return analyze_bytes(data.encode() if isinstance(data, str) else data, write=[RULE], **options)


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def cells_of(text):
    return list(csv.reader(io.StringIO(text)))


def as_parquet(rows, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def observation(number, payment, **more):
    return {
        "id": f"obs-{number}",
        "trace_id": f"trace-{number}",
        "type": "TOOL",
        "name": "refund",
        "start_time": f"2026-01-01 10:{number // 60 % 60:02}:{number % 60:02}.000000",
        "end_time": "2026-01-01 11:00:00.000000",
        "input": json.dumps({"payment_id": payment, "note": 'two\n"lines"'}, indent=1),
        "output": "done",
        **more,
    }


@pytest.mark.parametrize(
    "saved",
    [
        PHOENIX.replace("\n", "\r\n").encode("utf-8-sig"),
        PHOENIX.replace("\n", "\r").encode(),
        as_csv(cells_of(PHOENIX), delimiter=";").encode(),
        as_csv(cells_of(PHOENIX), delimiter="\t").encode("utf-16"),
        as_csv([*row, "", ""] for row in [["Spans"], [], *cells_of(PHOENIX), []]).encode(),
        gzip.compress((PHOENIX + PHOENIX).encode()),
    ],
    ids=["excel", "mac", "semicolons", "unicode text", "title and padding", "joined"],
)
def test_a_csv_as_a_spreadsheet_saves_it(saved):
    assert report_on(saved).findings == report_on(PHOENIX).findings != []


@pytest.mark.parametrize(
    ("column", "value", "lost"),
    [
        ("start_time", "12/25/2026 8:36", "the time '12/25/2026 8:36' has lost"),
        ("start_time", "36:52.7", "has lost its form or its seconds"),
        ("start_time", "1.79819E+12", "has lost its form or its seconds"),
        ("context.trace_id", "2.80861E+31", "the id 2.80861E+31 has lost its digits"),
        ("attributes.gen_ai", "{'tool': {'call", "gen_ai attributes are cut short"),
    ],
)
def test_what_a_spreadsheet_has_lost_is_named(column, value, lost):
    header, *rows = cells_of(PHOENIX)
    place = next(n for n, row in enumerate(rows) if row[1] == "execute_tool refund")
    rows[place][header.index(column)] = value
    report = report_on(as_csv([header, *rows]))
    assert codes(report) == ["incomplete_evidence"]
    assert lost in report.findings[0].message
    assert f"line {place + 2}" in report.findings[0].message


def test_a_csv_that_is_cut_off_is_not_safe():
    rows = [observation(1, "p1"), observation(2, "p2")]
    whole = as_csv([rows[0], *(row.values() for row in rows)])
    assert report_on(whole).safe
    for cut in (8, 30, 100):
        assert codes(report_on(whole[:-cut])) == ["incomplete_evidence"]


@pytest.mark.parametrize("form", ["csv", "csv.gz", "parquet", "jsonl"])
def test_a_table_gives_the_same_in_parts(form, monkeypatch):
    rows = [observation(n, f"p{n % 590}") for n in range(600)]
    rows[400]["start_time"] = "yesterday"
    text = as_csv([rows[0], *(row.values() for row in rows)]).encode()
    data = {
        "csv": text,
        "csv.gz": gzip.compress(text),
        "parquet": as_parquet(rows, row_group_size=50),
        "jsonl": "".join(json.dumps(row) + "\n" for row in rows).encode(),
    }[form]
    whole = report_on(data)
    assert codes(whole) == ["duplicate_write"] * 10 + ["incomplete_evidence"]
    monkeypatch.setattr(dispatch, "INLINE_BYTES", 0)
    monkeypatch.setattr(tasks, "SPLIT_BYTES", 8000)
    splits, divide = [], tasks._splits
    monkeypatch.setattr(
        tasks, "_splits", lambda *a, **k: (splits.append(x) or x for x in divide(*a, **k))
    )
    in_parts = report_on(data, jobs=2)
    assert len(splits) > 3
    assert in_parts.counts == whole.counts
    places = [
        [each.message.rpartition("spans")[2] for each in x.findings] for x in (whole, in_parts)
    ]
    assert places[0] == places[1]


def test_clickhouse_as_csv_and_as_parquet():
    rows = list(map(json.loads, (PRODUCERS / "clickhouse/timeout.jsonl").read_text().splitlines()))
    expected = report_on(json.dumps({"meta": [], "data": rows, "rows": len(rows)})).findings
    assert report_on(as_csv([rows[0], *(row.values() for row in rows)])).findings == expected != []
    maps = pyarrow.map_(pyarrow.binary(), pyarrow.binary())
    table = pyarrow.table(
        {name: [row[name] for row in rows] for name in rows[0] if "Attributes" not in name}
    )
    table = table.append_column(
        "SpanAttributes", pyarrow.array([x["SpanAttributes"] for x in rows], maps)
    )
    table = table.set_column(0, "Timestamp", table["Timestamp"].cast(pyarrow.timestamp("ns")))
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    [finding] = report_on(file.getvalue()).findings
    assert [x.start_us for x in finding.operations] == [x.start_us for x in expected[0].operations]


def test_parquet_that_cannot_be_read(monkeypatch):
    data = as_parquet([observation(1, "p1")])
    with pytest.raises(InputError, match="Parquet, but cut short"):
        report_on(data[:-20])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"needs the tables extra"):
        report_on(data)


def test_one_span_in_two_of_a_stores_forms_counts_once():
    forms = [PRODUCERS / f"phoenix-vercel-ai-7/twice.{end}" for end in ("csv", "jsonl", "parquet")]
    assert analyze(*forms, write=[RULE]).counts.writes == 2


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl"])
def test_any_table_through_columns(form, tmp_path):
    rows = [
        {"Call": n, "When": 1_800_000_000 + n, "Function": "refund", "Outcome": outcome}
        | {"Given": json.dumps({"payment_id": payment})}
        for n, (payment, outcome) in enumerate([("p1", "ok"), ("p1", "ok"), ("p2", "timeout")], 1)
    ]
    data = {
        "csv": as_csv([rows[0], *(row.values() for row in rows)]).encode(),
        "parquet": as_parquet(rows),
        "jsonl": "".join(json.dumps(row) + "\n" for row in rows).encode(),
    }[form]
    (config := tmp_path / "agentidem.toml").write_text(COLUMNS)
    assert codes(report_on(data, config=config)) == ["duplicate_write", "unknown_outcome"]
    config.write_text(COLUMNS.replace("When", "Began"))
    with pytest.raises(InputError, match="no column 'Began'"):
        report_on(data, config=config)


def test_an_unknown_table_leads_to_columns_and_then_to_rules(tmp_path):
    rows = [[f"c{n}", 1_800_000_000 + n, "refund", '{"payment_id": "p1"}', "ok"] for n in (1, 2)]
    (tmp_path / "calls.csv").write_text(
        as_csv([["call_id", "When", "Function", "Given", "Outcome"], *rows])
    )
    assert "[columns]" in command("analyze", "calls.csv", cwd=tmp_path).stderr
    (tmp_path / "agentidem.toml").write_text(COLUMNS.replace("Call", "call_id"))
    assert command("init", "calls.csv", cwd=tmp_path).returncode == 0
    # With no results, only the user can say that each call made something.
    assert command("analyze", "calls.csv", cwd=tmp_path).returncode == 3
    config = tmp_path / "agentidem.toml"
    config.write_text(config.read_text().replace("\nguess = true", ""))
    assert command("analyze", "calls.csv", cwd=tmp_path).returncode == 1


@pytest.mark.parametrize(
    ("columns", "why"),
    [
        ('span_id = "a"', "give at least"),
        ('spanid = "a"', "did you mean span_id"),
        ("span_id = 3", "the name of a column"),
        ('span_id = "a"\nstart = "b"\nname = "c"\nduration_unit = "h"', "duration_unit is one of"),
    ],
)
def test_bad_columns(columns, why, tmp_path):
    (config := tmp_path / "agentidem.toml").write_text(f"[columns]\n{columns}")
    with pytest.raises(InputError, match=why):
        report_on(PHOENIX, config=config)


@pytest.mark.parametrize(
    "more",
    [
        {"meta": {"cursor": "abc"}},
        {"meta": {"page": 1, "totalPages": 2}},
        {"meta": {"page": 2, "totalPages": 2}},
        {"cursors": {"next": "abc"}},
        {"next_cursor": "abc"},
        {"rows": 1, "rows_before_limit_at_least": 9},
    ],
)
def test_one_page_of_several_is_not_safe(more):
    page = {"data": [observation(1, "p1")]}
    assert report_on(json.dumps(page | {"meta": {"cursor": None}, "next_cursor": None})).safe
    assert codes(report_on(json.dumps(page | more))) == ["incomplete_evidence"]


def test_all_of_phoenixs_pages_are_whole():
    rows = json.loads((PRODUCERS / "phoenix-smolagents/twice.rest.json").read_text())["data"]
    pages = [
        json.dumps({"data": rows[at : at + 3], "next_cursor": (rows + [{}] * 3)[at + 3].get("id")})
        for at in range(0, len(rows), 3)
    ]
    assert codes(report_on("\n".join(pages))) == ["duplicate_write"]
    assert "incomplete_evidence" in codes(report_on("\n".join(pages[::2])))


def test_a_row_that_has_not_ended_is_of_unknown_outcome():
    assert codes(report_on(json.dumps(observation(1, "p1", end_time=None)))) == ["unknown_outcome"]


def test_our_own_spans_in_langfuses_metadata():
    ours = {"kind": "WRITE", "name": "refund", "status": "SUCCESS", "identity": "p1"}
    attributes = json.dumps({f"agentidem.operation.{k}": v for k, v in ours.items()})
    rows = [observation(n, "", type="SPAN", metadata={"attributes": attributes}) for n in (1, 2)]
    assert codes(analyze_bytes(json.dumps(rows).encode())) == ["duplicate_write"]
    rows[1]["metadata"]["attributes"] = attributes[:60]
    assert codes(analyze_bytes(json.dumps(rows).encode())) == ["incomplete_evidence"]


@pytest.mark.parametrize(
    ("warning", "expected"),
    [
        ("trace has more than 10 spans, showing first 10 spans only", ["incomplete_evidence"]),
        ("clock skew adjustment disabled; not applying calculated delta of 2ms", []),
    ],
)
def test_jaegers_warnings_in_otlp(warning, expected):
    spans = [op(), span({"@jaeger@warnings": [warning]})]
    assert codes(judge(*spans)) == expected
    assert codes(analyze_bytes(json.dumps({"result": batch(spans)}).encode())) == expected
