"""The short cut must give exactly what the general way gives."""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from agentidem_analyzer import analyze
from agentidem_analyzer.engine import mapping
from support import analyze_bytes, batch, lines, op, seal

ODD_VALUES = [
    "",
    "x",
    "0",
    "-1",
    "007",
    "9" * 17,
    "é",
    'a"b',
    "a\\",
    "A" * 32,
    "f" * 32,
    "READ",
    "LOST",
    "****",
]
ODD_KEYS = [
    "agentidem.operation.idempotency_key",
    "agentidem.run.id",
    "error.type",
    "code.file.path",
    "name",
]


def plain_spans():
    spans = []
    for number in range(12):
        name, identity = f"i{number // 3}", f"p{number % 4}"
        place = {"invocation__id": name, "index": number % 3, "observation": "RECEIVED"}
        if number % 3:
            place |= {
                "ledger__id": "l",
                "ledger__sequence": number,
                "identity_hash": f"{number % 4:032x}",
            }
            spans.append(op(identity=identity, **place))
        else:
            spans += [op(identity=None, kind="READ", **place), seal(name, 3)]
    return spans


def both_ways(data):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        with patch.object(mapping, "EXPRESS_BYTES", 0):
            quick = analyze(file.name)
        return quick, analyze(file.name)


def test_the_short_cut_is_really_taken():
    with (
        patch.object(mapping.Mapper, "add") as general_way,
        patch.object(mapping, "EXPRESS_BYTES", 0),
    ):
        analyze_bytes(lines(batch(plain_spans())))
    assert sum(len(call.args[0]) for call in general_way.call_args_list) == 3  # one of each kind


@given(st.data())
@settings(max_examples=400)
def test_any_variation_gives_the_same_report(data):
    spans = plain_spans()
    for _ in range(data.draw(st.integers(0, 3))):
        change = data.draw(st.sampled_from(["value", "type", "key", "drop", "repeat", "field"]))
        odd, at = data.draw(st.sampled_from(ODD_VALUES)), data.draw(st.integers(0, 20))
        key = data.draw(st.sampled_from(ODD_KEYS))
        field = data.draw(
            st.sampled_from(
                ["traceId", "spanId", "parentSpanId", "startTimeUnixNano", "endTimeUnixNano"]
            )
        )
        for span in spans[data.draw(st.integers(0, 15)) :: data.draw(st.sampled_from([1, 2, 99]))]:
            attributes = span["attributes"]
            attribute = attributes[at % len(attributes)]
            if change == "value":
                attribute["value"] = dict.fromkeys(attribute["value"], odd)
            elif change == "type":
                attribute["value"] = {"intValue": at} if at % 2 else {"stringValue": odd}
            elif change == "key":
                attributes.append({"key": key, "value": {"stringValue": odd}})
            elif change == "drop" and len(attributes) > 1:
                attributes.remove(attribute)
            elif change == "repeat":
                attributes.append({"key": attribute["key"], "value": {"stringValue": odd}})
            else:
                span[field] = odd
    separators = data.draw(st.sampled_from([(",", ":"), (", ", ": ")]))
    # The first batch teaches the templates, and the second is then skimmed.
    first = batch(plain_spans() if data.draw(st.booleans()) else spans)
    second = batch(spans, "production")
    second["resourceSpans"] += batch(spans, "staging")["resourceSpans"] * data.draw(
        st.integers(0, 1)
    )
    texts = (
        json.dumps(each, separators=separators, ensure_ascii=False) for each in (first, second)
    )
    quick, general = both_ways(
        "\n".join(texts).encode()[: data.draw(st.sampled_from([None, -900]))]
    )
    assert quick == general
