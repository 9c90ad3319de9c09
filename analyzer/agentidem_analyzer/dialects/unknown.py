"""Spans that a rule names, and that no dialect knows for a tool's.

To pass over one would hide its repeats, so it is read as a call. But it may only be a wrapper
around the real call, or a step inside it, so it gives way to any better record of that call.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Final

from agentidem_otel.catalogue.rules import ABSENT, ToolRule, find

from ..model.records import Record, Span
from .ancestry import MAX_NEIGHBOURS, Ancestry
from .nesting import is_nested_in_itself
from .tool_span import ToolSpan, arguments_of

LAYER: Final = "span"
SETTING = "give the span an attribute for each field of the rule, or put @write on the function"

_NAMES_A_TOOL = re.compile(r"(?i)(\A|[._])tool[._]?(call[._]?)?name\Z")
# The same without the dots and underscores, for the compiled module.
NAME_ENDINGS = ("toolname", "toolcallname")
_VERB_BEFORE = re.compile(
    r"(?i)\A((execut|runn|call|invok)\w*[ _])?(tool([ _]?call)?|function|call(ing)?)\W+"
)
_VERB_AFTER = re.compile(r"(?i)[._ ](_?a?run|tool|a?call|execute|a?invoke)\Z")
_HOLDS_ARGUMENTS = re.compile(r"(?i)input|arg|param")
# The span is about something else, though it may be named after it.
_OTHER_SUBJECTS = ("db.", "http.", "messaging.", "url.", "gen_ai.agent.", "gen_ai.request.")
_OTHER_KINDS = ("AGENT", "EMBEDDING", "GENERATION", "LLM", "CHAT_MODEL", "RETRIEVER", "EVENT")
_KINDS = (
    "openinference.span.kind",
    "traceloop.span.kind",
    "langfuse.observation.type",
    "langsmith.span.kind",
    "mlflow.spanType",
)


def ruled_name(name: str, rules: Mapping[str, ToolRule]) -> str | None:
    """`refund` for `refund.run`, `Tool: refund` or `shop.tools.refund`, if that has a rule."""
    bare = _VERB_AFTER.sub("", _VERB_BEFORE.sub("", name))
    last = "" if " " in bare else bare.rpartition(".")[2].rpartition("__")[2]
    ruled = (x for x in (name, bare, last) if x in rules and rules[x].kind == "write")
    return next((each for each in ruled if not rules[each].for_requests), None)


def respelled(name: str, rules: Mapping[str, ToolRule]) -> str:
    """`refund` for a tool named `Refund` that has no rule of its own, if `refund` writes."""
    if name in rules:
        return name
    alike = (each for each in rules if _bare(each) == _bare(name))
    return next((each for each in alike if rules[each].kind == "write"), name)


def _bare(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip(" \t\r\n\0.*`")


def read(span: Span, rules: Mapping[str, ToolRule], by_its_name: str | None) -> ToolSpan | None:
    """`by_its_name` is the `ruled_name` of the span's own name."""
    attributes = span.attributes
    given = (str(v) for k, v in attributes.items() if "ame" in k and _NAMES_A_TOOL.search(k))
    name = by_its_name or next(filter(None, (ruled_name(each, rules) for each in given)), None)
    if name is None or span.is_server or any(k.startswith(_OTHER_SUBJECTS) for k in attributes):
        return None
    if any(str(attributes.get(each)).strip('"').upper() in _OTHER_KINDS for each in _KINDS):
        return None
    rule = rules[name]
    fields = {} if is_a_node(span) else dict(_fields_in(attributes, rule))
    is_whole = bool(rule.identity) and fields.keys() >= set(rule.identity or ())
    return ToolSpan(name, fields if is_whole else None, is_a_tool=False)


def is_a_node(span: Span) -> bool:
    """A graph's node is given the whole state, and may decide to do nothing."""
    return any("langgraph_node" in f"{k} {v}" for k, v in span.attributes.items() if "meta" in k)


def _fields_in(attributes: dict[str, Any], rule: ToolRule) -> Iterator[tuple[str, Any]]:
    inputs = [arguments_of(v) for k, v in attributes.items() if _HOLDS_ARGUMENTS.search(k)]
    for path in filter(None, [*(rule.identity or ()), rule.idempotency_key]):
        values = [v for k, v in attributes.items() if k == path or k.endswith(f".{path}")]
        values += (find(each, path) for each in inputs)
        if found := [value for value in values if value is not ABSENT and value is not None]:
            yield path, found[0]


def without_lesser_views(records: list[Record], parents: Mapping[str, str]) -> list[Record]:
    """One trace's ordered records, less the unknown spans that a better record stands for."""
    if not any(record.is_a_guess for record in records):
        return records
    ancestry, lesser = Ancestry(records, parents), set()
    for inner in records:
        for outer in ancestry.ancestors(inner):
            if is_nested_in_itself(outer, inner):
                continue  # folding tells a wrapper from a retry
            if _is_same_tool(inner, outer) and (inner.is_a_guess or outer.is_a_guess):
                # An inner one that has the identity may be one of several tries.
                is_better = _worth(inner) > _worth(outer) or _worth(inner) == _worth(outer) == 1
                lesser.add(id(outer if is_better else inner))
    # Some instrumentations keep a tree of their own, so only the times show what is inside what.
    recent: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        alike = recent[record.name.rpartition(".")[2]]
        for other in alike[-MAX_NEIGHBOURS:]:
            is_one_call = record.end <= other.end and record.parent_id != other.parent_id
            if is_one_call and record.is_a_guess != other.is_a_guess:
                lesser.add(id(record if record.is_a_guess else other))
        alike.append(record)
    return [record for record in records if id(record) not in lesser]


def _is_same_tool(one: Record, other: Record) -> bool:
    return one.name.rpartition(".")[2] == other.name.rpartition(".")[2]


def _worth(record: Record) -> int:
    return bool(record.arguments) if record.is_a_guess else 2
