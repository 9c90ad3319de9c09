"""What holds for every file of the catalogue."""

import re
import tomllib

import pytest

from agentidem_otel.catalogue import lookup
from agentidem_otel.catalogue.schema import check
from agentidem_otel.channels.paths import hidden, read_path

NAMES = sorted(path.stem for path in lookup.FOLDER.glob("*.toml"))


@pytest.mark.parametrize("name", NAMES)
def test_an_entry_is_valid_and_has_its_sources(name):
    table = tomllib.loads((lookup.FOLDER / f"{name}.toml").read_text())
    check(table, name)
    assert table.keys() >= {"title", "category", "sources", "calls"}
    assert table.keys() & {"hosts", "anywhere"}
    assert "extends" not in table or lookup.named(table["extends"])


@pytest.mark.parametrize("name", NAMES)
def test_its_hosts_lead_to_it(name):
    head = lookup.heads()[name]
    for each in head.hosts + head.test_hosts:
        host, _, start = each.replace("*", "acme").partition("/")
        assert lookup.built_in_at(host, f"/{start}").name == name


@pytest.mark.parametrize("name", NAMES)
def test_a_write_is_found_again_by_the_path_that_its_span_shows(name):
    table = tomllib.loads((lookup.FOLDER / f"{name}.toml").read_text())
    service = lookup.named(name)
    for call in service.calls[: len(table["calls"])]:
        if call.kind in ("read", "model", "telemetry"):
            continue
        for pattern in (each for each in call.requests if " " in each):
            method, path = pattern.split()
            path = re.sub(r"\{\w*\}", "Zq8xK2mP9vL4nR7tW1yB5cD3", path).replace("*", "x")
            shown = hidden(read_path(path).shown)
            assert call in service.calls_for(f"{method.replace('*', 'POST')} {shown}"), pattern


def test_the_hosts_that_write_by_get_are_found_without_parsing_every_file():
    services = filter(lookup._writes_by_get, map(lookup.named, NAMES))
    hosts = (host.partition("/")[0] for each in services for host in each.hosts + each.test_hosts)
    expected = sorted({host.rpartition("*")[2] for host in hosts})
    assert list(lookup.Catalogue().hosts_that_write_by_get) == expected != []
