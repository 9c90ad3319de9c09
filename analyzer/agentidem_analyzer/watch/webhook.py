"""Alerts as JSON for a webhook, with a `text` that Slack shows."""

import json
import logging
import time
from collections import defaultdict
from dataclasses import dataclass
from html import escape

import httpx

from agentidem_otel.contract.canonical import digest

from ..checks.findings import plural
from ..model.report import Counts, Finding, Report, Retraction, group_key
from ..outputs.text import causes_of, facts_of, source_of, visible
from ..outputs.triage import Bug, bugs_of
from ..readers.sources.http import retry_after
from ..state.findings import Alert
from .alerts import MOST_IN_A_MESSAGE, Message
from .sending import TIMEOUT_SECONDS, Failure, NotTaken, host_of

# A flood is more findings of one bug than this, with no calm of that many seconds between two.
_MOST_SENT_ALONE = 5
_CALM_SECONDS = 600
# Between the messages of a flood. The wait doubles from the first to the longest.
_FIRST_WAIT, _LONGEST_WAIT = 2, 300
_IDENTITIES_IN_TEXT = 10
_MAX_LINE = 500
_TIMEOUT = httpx.Timeout(TIMEOUT_SECONDS, connect=10)


@dataclass
class _Flood:
    findings: int = 0
    sent_at: float = 0
    wait: float = 0


class Webhook:
    name = "webhook"

    def __init__(self, url: str) -> None:
        self._url = url
        self._host = host_of(url, receiver="The webhook", example="https://hooks.example.com/a1")
        # It would log the whole address, once an invariant's module has set up logging.
        logging.getLogger("httpx").setLevel(logging.WARNING)
        self._floods: defaultdict[str, _Flood] = defaultdict(_Flood)

    def topic_of(self, finding: Finding) -> str:
        return ascii(group_key(finding))

    def groups(self, topic: str, alerts: list[Alert]) -> list[list[Alert]]:
        flood, now = self._floods[topic], time.monotonic()
        if now > flood.sent_at + _CALM_SECONDS:
            flood = self._floods[topic] = _Flood()
        if now < flood.sent_at + flood.wait:
            return []
        flood.findings += len(alerts)
        flood.sent_at = now
        if flood.findings <= _MOST_SENT_ALONE:
            return [[each] for each in alerts]
        has_more = len(alerts) == MOST_IN_A_MESSAGE
        longer = min(max(_FIRST_WAIT, 2 * flood.wait), _LONGEST_WAIT)
        flood.wait = _FIRST_WAIT if has_more else longer
        return [alerts]

    def compose(self, alerts: list[Alert]) -> Message:
        key = digest(" ".join(each.key for each in alerts))
        return Message(key, _body(alerts), alerts)

    def send(self, message: Message) -> None:
        headers = {"Content-Type": "application/json", "Idempotency-Key": message.key}
        try:
            with httpx.stream(
                "POST", self._url, content=message.body, headers=headers, timeout=_TIMEOUT
            ) as reply:
                status = reply.status_code
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            is_unreachable = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise NotTaken(
                f"no reply from {self._host} ({type(error).__name__})",
                Failure.UNREACHABLE if is_unreachable else Failure.UNCLEAR,
            ) from None
        if not reply.is_success:
            raise NotTaken.of_status(self._host, status, retry_after(reply.headers))


def _body(alerts: list[Alert]) -> bytes:
    """A message has findings or retractions, and never both."""
    findings = [each.finding for each in alerts]
    left_out = {"operations", "fix"} if len(findings) > 1 else None
    listed = [
        finding.model_dump(mode="json", exclude=left_out) | {"alert_id": alert.key}
        for finding, alert in zip(findings, alerts, strict=True)
    ]
    nothing = Counts(spans=0, operations=0, writes=0)
    report = Report(evidence="unsealed", counts=nothing, findings=findings, invariants=[])
    if retractions := [each for each in findings if isinstance(each, Retraction)]:
        text, [group, *others] = _text_of_retractions(retractions), report.groups
        if others:
            group.count, group.operation, group.service = len(retractions), None, None
        lists = {"findings": [], "retractions": listed}
    else:
        [bug] = bugs_of(report)
        text, group, lists = _text(bug), bug.group, {"findings": listed}
    return json.dumps({"text": text, "group": group.model_dump(mode="json"), **lists}).encode()


def _text(bug: Bug) -> str:
    group, example = bug.group, bug.example
    facts = facts_of(example)
    lines = [f"{group.severity}: {bug.heading}", example.message]
    if group.count > 1:
        lines = [f"{lines[0]} ({plural(group.count, 'finding')})", f"For example: {lines[1]}"]
        named = [each.identity for each in bug.findings if each.identity]
        shown = ", ".join(named[:_IDENTITIES_IN_TEXT]) + ", …" * bool(named[_IDENTITIES_IN_TEXT:])
        facts = {"identities": shown, "cause": causes_of(group), "fix": group.fix or ""}
        facts |= {"at": source_of(group) or "", "trace": example.link or ""}
    facts["trace"] = facts.get("trace") or " ".join(example.all_trace_ids[:2])
    lines += (f"{name}: {value}" for name, value in facts.items() if value)
    return _for_slack(lines)


def _text_of_retractions(retractions: list[Retraction]) -> str:
    first, count = retractions[0], len(retractions)
    if count == 1:
        lines = [f"Taken back: {_subject_of(first)}", first.message]
        trace = first.link or " ".join(first.trace_ids[:2])
        return _for_slack(lines + [f"trace: {trace}"] * bool(trace))
    lines = [f"{_subject_of(x)}: {x.reason}" for x in retractions[:_IDENTITIES_IN_TEXT]]
    more = ["…"] * (count > _IDENTITIES_IN_TEXT)
    return _for_slack([f"Taken back: {plural(count, 'finding')}", *lines, *more])


def _subject_of(retraction: Retraction) -> str:
    about = retraction.operation or retraction.invocation_id or retraction.ledger_id
    identity = f"({retraction.identity})" if retraction.identity else ""
    return retraction.retracted_code + (f" of {about}{identity}" if about else "")


def _for_slack(lines: list[str]) -> str:
    # Slack reads <!channel> and <address|label> as markup.
    return "\n".join(escape(visible(line[:_MAX_LINE]), quote=False) for line in lines)
