"""Two apps of the field trial, installed from their registries. `make field` runs them all."""

import pytest

from scripts import field


def test_each_app_has_a_short_config_and_a_row():
    assert field.names() == sorted(field.published())
    for name in field.names():
        assert len((field.FOLDER / name / "agentidem.toml").read_text().splitlines()) <= 20


@pytest.mark.parametrize("name", ["llm", "openai-agents-js"])
def test_its_verdict_is_the_published_one(name, tmp_path):
    report, _ = field.tested(name, tmp_path / "suite", ["--scenario=core", "--timeout=600"])
    assert report["safety"] == field.published()[name]
    if report["safety"] == "unsafe":
        assert field.is_confirmed(name, tmp_path / "by hand")
