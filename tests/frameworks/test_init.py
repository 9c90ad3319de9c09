"""`init`'s unedited config, on real agents that run with the client hooks."""

from contextlib import ExitStack

import httpx
import pytest

from agentidem_analyzer import analyze
from frameworks.resends import recorded_to
from frameworks.test_requests import with_langchain, with_openai_agents, with_pydantic_ai
from support import codes, command_in_process


@pytest.mark.parametrize("looks_first", [True, False])
@pytest.mark.parametrize("framework", [with_langchain, with_pydantic_ai, with_openai_agents])
def test_a_redelivery_is_an_error_only_if_it_refunds(
    framework, looks_first, service, spans, tmp_path
):
    def refund(payment_id: str) -> dict[str, str]:
        """Refund a payment."""
        if not (looks_first and service.effects):
            httpx.post(f"{service.url}/refunds", json={"payment": payment_id}, verify=False)
        return {"status": "refunded"}

    with ExitStack() as cleanup, recorded_to(file := tmp_path / "spans.jsonl"):
        agent = framework(refund, "span", cleanup)
        agent()
        agent()
    assert command_in_process("init", file, cwd=tmp_path).returncode == 0
    report = analyze(file, config=tmp_path / "agentidem.toml")
    assert len(service.effects) == (1 if looks_first else 2)
    assert codes(report) == ["possible_duplicate_write" if looks_first else "duplicate_write"]
