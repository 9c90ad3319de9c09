"""Generated agents hold `test` and `analyze` to each other, and to what really happened."""

import tempfile
import uuid
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

from agentidem_analyzer import analyze, test_agent
from agentidem_otel import invocation, write
from support import World, retry


@dataclass(frozen=True)
class Tool:
    explicit_identity: bool = True
    scope: str = "invocation"
    # "stable" is right. "fresh" differs on each attempt, and "narrow" leaves the scope out.
    key: str | None = None


@dataclass(frozen=True)
class Call:
    tool: int = 0
    payee: str = "ann"
    retries: bool = False


@dataclass(frozen=True)
class Block:
    """A `with invocation(...)`, and what the code around it does if it times out."""

    body: tuple
    delivery_id: str | None = None
    on_timeout: str = "raise"


class Agent:
    """Runs its blocks in turn. Each effect is named after the logical write that it is meant as."""

    def __init__(self, tools, blocks):
        self.tools, self.blocks, self.world = tools, blocks, World()
        self.meant_by_key, self.scopes_with_no_id = defaultdict(set), defaultdict(set)

    def __call__(self):
        for position, block in enumerate(self.blocks):
            self.run(block, position, None)

    def run(self, node, position, delivery_id):
        if isinstance(node, Call):
            arguments = (self.call, node, position, delivery_id)
            retry(*arguments) if node.retries else self.call(*arguments[1:])
            return

        def body():
            with invocation("work", delivery_id=node.delivery_id):
                for child in node.body:
                    self.run(child, position, delivery_id or node.delivery_id)

        if node.on_timeout == "retry":
            retry(body)
        elif node.on_timeout == "skip":
            with suppress(TimeoutError):
                body()
        else:
            body()

    def call(self, call, position, delivery_id):
        tool, name = self.tools[call.tool], f"tool{call.tool}"
        scope = (delivery_id or position) if tool.scope == "invocation" else None
        meant = (name, call.payee, scope)
        keys = {"stable": repr(meant), "fresh": uuid.uuid4().hex, "narrow": name + call.payee}
        key = keys.get(tool.key)
        if key:
            self.meant_by_key[key].add(meant)
        if isinstance(scope, int):
            self.scopes_with_no_id[name, call.payee].add(scope)
        write(
            name=name,
            identity=(lambda payee: payee) if tool.explicit_identity else None,
            idempotency_key=lambda key: key,
            scope=tool.scope,
        )(lambda payee, key: self.world.make(meant, key))(call.payee, key)

    def has_duplicate(self):
        return max(Counter(self.world.effects).values(), default=0) > 1

    def shares_a_key(self):
        return any(len(meant) > 1 for meant in self.meant_by_key.values())

    def shares_a_key_between_ids(self):
        """With no delivery id, a second use of a key looks like a redelivery done right."""
        return any(
            len(meant) > 1 and all(isinstance(scope, str) for _, _, scope in meant)
            for meant in self.meant_by_key.values()
        )

    def is_ambiguous(self):
        """It repeats a write in invocations with no id, so its spans cannot show a retry."""
        return any(len(scopes) > 1 for scopes in self.scopes_with_no_id.values())


tools = st.builds(
    Tool,
    explicit_identity=st.booleans(),
    scope=st.sampled_from(["invocation", "global"]),
    key=st.sampled_from([None, "stable", "fresh", "narrow"]),
)
calls = st.builds(
    Call, tool=st.integers(0, 1), payee=st.sampled_from(["ann", "bob"]), retries=st.booleans()
)


def blocks(children):
    return st.builds(
        Block,
        body=st.lists(children, min_size=1, max_size=2).map(tuple),
        delivery_id=st.sampled_from([None, None, "m1", "m2"]),
        on_timeout=st.sampled_from(["raise", "retry", "skip"]),
    )


agents = {
    "tools": st.tuples(tools, tools),
    "blocks": st.lists(blocks(calls | blocks(calls)), min_size=1, max_size=3),
}


def gist(findings):
    # Not the cause: under test all of a run's invocations are one, so none is a redelivery.
    return Counter((f.code, f.operation, f.identity_hash, str(f.effects)) for f in findings)


@settings(max_examples=60)
@given(**agents)
@example(tools=[Tool()], blocks=[Block((Call(),)), Block((Call(),))])
@example(tools=[Tool()], blocks=[Block((Block((Call(),), "m1"), Block((Call(),), "m2")))])
@example(tools=[Tool(key="narrow")], blocks=[Block((Call(),)), Block((Call(),))])
@example(tools=[Tool(key="narrow")], blocks=[Block((Call(),), "m1"), Block((Call(),), "m2")])
def test_the_baseline_is_judged_as_production_would_be(use_provider, tools, blocks):
    agent = Agent(tools, blocks)
    exporter = use_provider(TracerProvider())
    agent()
    in_production = analyze(exporter.get_finished_spans())
    codes = {finding.code for finding in in_production.findings}
    assert ("duplicate_write" in codes) == agent.has_duplicate()
    assert agent.shares_a_key_between_ids() <= ("key_reused" in codes) <= agent.shares_a_key()
    baseline = test_agent(agent, reset=agent.world.reset, cases=["baseline"]).baseline
    assert gist(baseline.findings) == gist(in_production.findings)
    assert baseline.safety == in_production.safety


@settings(max_examples=25)
@given(**agents)
@example(tools=[Tool()], blocks=[Block((Call(),), on_timeout="retry")])
@example(tools=[Tool()], blocks=[Block((Call(),), on_timeout="retry")] * 2)
@example(tools=[Tool(key="stable")], blocks=[Block((Call(),), on_timeout="retry")] * 2)
@example(tools=[Tool(key="stable")], blocks=[Block((Call(),), on_timeout="skip")] * 2)
@example(
    tools=[Tool(explicit_identity=False), Tool(explicit_identity=False, key="fresh")],
    blocks=[Block((Call(), Call())), Block((Call(tool=1),), "m2")],
)
def test_each_case_is_judged_as_its_spans_are_and_as_the_world_was(tools, blocks):
    agent, duplicated = Agent(tools, blocks), {}

    def note_the_truth(history):
        duplicated[history[0].span_id] = agent.has_duplicate()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "spans")
        options = {"reset": agent.world.reset, "invariants": [note_the_truth], "spans_out": path}
        report = test_agent(agent, **options)
        analyzed = analyze(path).findings
    assert report.results
    for result in report.runs:
        span_ids = {operation.span_id for operation in result.operations}
        theirs = [each for each in analyzed if each.operations[0].span_id in span_ids]
        # A lost write shows only beside the baseline, which `analyze` does not have.
        ours = [each for each in result.findings if each.code != "lost_write"]
        if agent.is_ambiguous() and result.case.faults:
            # Only beside the baseline can a retry be told from the next piece of work.
            ours = [f for f in ours if "baseline" not in f.message]
        assert ours == theirs

        if duplicated[result.operations[0].span_id]:
            assert result.safety == "unsafe" or (agent.is_ambiguous() and not result.safe)
        elif not agent.shares_a_key():
            assert result.safe or (agent.is_ambiguous() and result.safety == "inconclusive")
    if all(tool.key == "stable" for tool in tools):
        assert report.safe
