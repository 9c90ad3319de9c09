"""Damage is reported alike, whether a file is read whole or in splits by several processes."""

import pytest

from agentidem_analyzer import analyze
from agentidem_analyzer.readers.framing import tasks
from agentidem_analyzer.readers.sources.files import opened
from support import batch, codes, lines, op


@pytest.mark.parametrize("character", [b"\x00", b"\x01", b"\t", b"\x1f"])
@pytest.mark.parametrize("field", ["identity", "name"])
def test_a_raw_control_character_in_a_string_is_damage(tmp_path, request, field, character):
    batches = [[op(identity=f"pay-{line}-{n}") for n in range(12)] for line in range(30)]
    batches[20][5] = op(**{field: "before@after"})
    data = lines(*map(batch, batches))
    path = tmp_path / "spans"
    path.write_bytes(data)
    assert analyze(path).safe

    path.write_bytes(data.replace(b"before@after", b"before" + character + b"after"))
    whole = analyze(path)
    assert (whole.safety, codes(whole)) == ("inconclusive", ["incomplete_evidence"])
    assert "line 21: " in whole.findings[0].message
    assert "control character" in whole.findings[0].message

    request.getfixturevalue("small_splits")
    with opened([str(path)]) as (file,):
        assert len(list(tasks.tasks({file: file.size}, task_bytes=1))) > 10
    assert analyze(path, jobs=2) == whole
