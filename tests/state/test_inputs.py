"""Reading only what is new, from files that grow and are rotated, and from stores."""

import gzip
import json
import lzma
import subprocess
import sys
import time

import pytest

from agentidem_analyzer import InputError, Jaeger, Langfuse, analyze
from readers.conftest import exports, run  # noqa: F401
from readers.test_jaeger_query import server  # noqa: F401
from readers.test_store_queries import RULE, asked, langfuse  # noqa: F401
from support import EPOCH, assert_refused, batch, codes, command, lines, op, seal


def test_every_format_as_it_is_written_a_few_bytes_at_a_time(exports, tmp_path):  # noqa: F811
    for name, data in exports.items():
        path, told = tmp_path / name, []
        for end in [1, 3, 9, *range(301, len(data), len(data) // 5), len(data)]:
            path.write_bytes(data[:end])
            told += codes(analyze(path, state=tmp_path / f"{name}.db"))
        assert sorted(told) == sorted(codes(analyze(path))), name
        assert analyze(path, state=tmp_path / f"{name}.db", grace=0).findings == [], name


def test_a_line_in_progress_is_a_finding_only_if_it_stays_so(cron, wait):
    line = lines(batch([op()]))
    assert cron(op(identity="p0"), grace=0).safe
    assert cron(data=line[:90], grace=0).safe
    wait(61)
    assert "spans.jsonl, line 2: a record is cut short" in cron(grace=0).findings[0].message
    assert cron(data=line[90:]).counts.writes == 1


@pytest.mark.parametrize(
    "rotated", ["spans-2026-12-25T10-00-00.000-size.jsonl", "spans.jsonl.1", "spans.jsonl.2.gz"]
)
def test_the_last_lines_of_a_rotated_file_are_read_and_no_others(cron, rotated):
    def of_the_file():
        return analyze(cron.file, state=cron.state)

    cron.append(*(op(identity=f"p{n}") for n in range(20)))
    assert of_the_file().counts.spans == 20
    cron.append(op(identity="p1"))
    content = cron.file.read_bytes()
    cron.file.unlink()
    cron.file.with_name(rotated).write_bytes(gzip.compress(content) if "gz" in rotated else content)
    cron.append(op(identity="p2"))
    report = of_the_file()
    assert ([each.identity for each in report.findings], report.counts.spans) == (["p1", "p2"], 2)


def test_a_file_is_followed_to_another_name(cron):
    cron(op())
    cron.append(op())
    cron.file.rename(cron.file.with_suffix(".old"))
    cron.file.touch()
    assert not analyze(cron.file, state=cron.state).safe


def test_a_file_that_is_emptied_and_grows_past_its_old_size_is_read_from_its_start(cron):
    cron(op())
    cron.file.write_bytes(lines(batch([op()]), batch([op(identity="p2")])))
    assert codes(cron()) == ["duplicate_write"]


@pytest.mark.parametrize("second", ["1", "2"])
def test_exports_of_one_size_that_begin_and_end_alike_are_both_read(cron, second):
    def run_on(name):
        padding = {"resourceSpans": [], "schemaUrl": "x" * 5000}
        padded = json.dumps(padding).encode() + b"\n"
        cron.file.with_name(name).write_bytes(padded + lines(batch([op(at=1)])) + padded)
        return cron().safety

    assert [run_on("1"), run_on(second)] == ["safe", "unsafe"]


def test_a_large_file_that_grows_or_is_copied_is_not_read_again(cron):
    assert cron(*(op(identity=f"p{n}", result="x" * 5000) for n in range(300))).safe
    assert cron(op(identity="p1")).counts.spans == 1
    cron.file.with_name("copy").write_bytes(cron.file.read_bytes())
    assert cron().counts.spans == 0


def test_a_rotated_copy_that_cannot_be_unpacked_is_not_passed_over(cron):
    cron.append(op())
    cron.file.with_name("spans.jsonl.1.xz").write_bytes(lzma.compress(lines(batch([op()]))))
    [finding] = analyze(cron.file, state=cron.state, grace=0).findings
    assert "xz archive" in finding.message


def test_a_table_is_read_again_when_it_changes(tmp_path):
    table, config = tmp_path / "calls.csv", tmp_path / "agentidem.toml"
    names = ("trace_id", "span_id", "name", "start", "end", "attributes")
    config.write_text("[columns]\n" + "".join(f'{name} = "{name}"\n' for name in names))
    cell = json.dumps({"agentidem.operation.kind": "WRITE", "agentidem.operation.identity": "p1"})
    cell = cell.replace("{", '{"agentidem.operation.status": "SUCCESS", ').replace('"', '""')
    rows, verdicts = [",".join(names)], []
    for n in (1, 2):
        rows.append(f'{n},{n},refund,2026-01-01T00:00:0{n}Z,2026-01-01T00:00:0{n}Z,"{cell}"')
        table.write_text("\n".join(rows))
        verdicts.append(analyze(table, config=config, state=tmp_path / "state").safety)
    assert verdicts == ["safe", "unsafe"]


def test_the_state_may_lie_among_the_spans(cron):
    cron.state = cron.file.with_name("state.db")
    assert cron(op()).safe and cron(grace=0).safe


def test_a_file_that_is_no_export_is_not_quiet(cron):
    assert not cron(data=b"these are the minutes of our last meeting\n").safe


def test_a_log_among_the_spans_is_reported_once_however_it_grows(cron):
    assert not cron(data=b"the first of many words that are no span\n").safe
    assert cron(data=b"more of them\n").safe
    assert not cron(data=lines(batch([op()]))[40:], grace=0).safe


def test_its_own_output_is_no_input(cron):
    cron.append(op())
    words = [sys.executable, "-m", "agentidem_analyzer", "analyze", cron.file.parent]
    for _ in range(2):
        with cron.file.with_name("log").open("a") as log:
            assert subprocess.run([*words, "--state", cron.state], stdout=log).returncode == 0


def test_a_glob_is_quiet_only_if_its_folder_is_there(cron):
    assert analyze(cron.file.with_name("*.gz"), state=cron.state).safe
    with pytest.raises(InputError, match=r"there is no folder .*typo"):
        analyze(cron.file.parent / "typo/*/*.gz", state=cron.state)


def test_an_empty_folder_is_quiet_and_a_missing_one_is_refused(cron):
    cron.file.unlink()
    assert command("analyze", cron.file.parent, "--state", cron.state).returncode == 0
    assert_refused(command("analyze", cron.file, "--state", cron.state), "spans.jsonl")


def test_standard_input(cron):
    words = ("analyze", "-", "--state", cron.state)
    assert [command(*words, input=lines(batch([op()]))).returncode for _ in "12"] == [0, 1]


def ago(seconds):
    return time.time_ns() / 1e9 - EPOCH - seconds


def test_jaeger_is_asked_only_for_recent_spans_and_each_counts_once(server, cron):  # noqa: F811
    def ask():
        return analyze(Jaeger(server.url, "shop", retries=0), state=cron.state)

    assert ask().safe
    server.spans = [op(at=ago(100)), op(identity="late", at=ago(1000))]
    assert [ask().counts.spans for _ in "12"] == [1, 0]
    server.spans.append(op(at=ago(50), trace=2))
    server.fails = lambda: True
    with pytest.raises(InputError, match="503"):
        ask()
    server.fails = lambda: False
    assert codes(ask()) == ["duplicate_write"]


def test_a_late_span_is_swept_up_and_a_longer_since_reaches_further(server, cron, wait):  # noqa: F811
    def ask(**more):
        return analyze(Jaeger(server.url, "shop", **more), state=cron.state)

    server.spans = [op(identity="old", at=ago(9000), trace=n) for n in (1, 2)]
    assert ask().safe
    server.spans += [op(identity="late", at=ago(1000), trace=n) for n in (3, 4)]
    wait(301)
    assert [each.identity for each in ask().findings] == ["late"]
    assert [each.identity for each in ask(since="6h").findings] == ["old"]


def test_a_misspelled_service_is_named_beside_one_that_has_spans(server, cron):  # noqa: F811
    server.spans = [op(at=ago(1000))]
    for _ in range(2):
        report = analyze(Jaeger(server.url, "shop"), Jaeger(server.url, "shpo"), state=cron.state)
        [sentence] = [each for each in report.not_covered if "Jaeger" in each]
        assert "no service 'shpo'" in sentence


def test_a_query_reaches_back_for_the_seal_of_a_long_invocation(server, cron, wait):  # noqa: F811
    began = ago(0)
    for index in range(4):
        server.spans.append(op(identity=f"p{index}", invocation__id="i", index=index, at=ago(0)))
        assert analyze(Jaeger(server.url, "shop"), state=cron.state).safe
        wait(250)
    server.spans.append(seal("i", 4, at=began, lasts=990))
    wait(3600)
    assert analyze(Jaeger(server.url, "shop"), state=cron.state).evidence == "complete"


def test_a_query_that_breaks_off_is_made_again(langfuse, cron):  # noqa: F811
    def ask():
        return analyze(Langfuse(langfuse.url, retries=0), write=[RULE], state=cron.state)

    langfuse.spoil = [None, 500]
    with pytest.raises(InputError, match="broke off"):
        ask()
    assert codes(ask()) == ["duplicate_write"]
    assert "fromStartTime" not in asked(langfuse.got[-1])
    assert ask().counts.spans == 0
    assert "fromStartTime" in asked(langfuse.got[-1])
