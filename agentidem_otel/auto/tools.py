"""The frameworks' hooks, put on every agent. They need tool rules, which the config gives."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ..integrations._hook import Hook
from ..taps.patching import Method
from .imports import LazyPatches, note_no_hook


def hook_tools(patches: LazyPatches, config: Path, is_wanted: Callable[[str], bool]) -> None:
    """A module of `integrations` imports its framework, so it is loaded only when it is used."""

    def ours(module: str) -> Any:
        return import_module(f"agentidem_otel.integrations.{module}")

    @cache
    def hook(layer: str) -> Hook:
        return Hook(layer, config=config)

    @cache
    def capability() -> object:
        return ours("pydantic_ai").IdempotencyHook(config=config)

    def tried(library: str, step: Callable[[], Any]) -> Any:
        """None if it fails, as with a version of the framework that the hook does not know."""
        try:
            return step() if patches.is_on else None
        except Exception as error:
            note_no_hook(library, error)
            return None

    def after(place: str, attach: Callable[[Any], None]) -> None:
        def make(original: Method) -> Method:
            def call(made: Any, /, *args: Any, **kwargs: Any) -> None:
                original(made, *args, **kwargs)
                tried(place.partition(".")[0], partial(attach, made))

            return call

        patches.patch(place, make)

    # Not by a `ToolNode`'s own `wrap_tool_call`, which changes what errors it catches.
    def around_tool(original: Method) -> Method:
        def call(node: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            run = tried("langgraph", lambda: partial(ours("_langgraph").run, hook("langchain")))
            body = partial(original, node, request, *args, **kwargs)
            return run(request, body) if run else body()

        return call

    def around_async_tool(original: Method) -> Method:
        async def call(node: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            run = tried(
                "langgraph", lambda: partial(ours("_langgraph").run_async, hook("langchain"))
            )
            body = partial(original, node, request, *args, **kwargs)
            return await (run(request, body) if run else body())

        return call

    def with_capability(original: Method) -> Method:
        def call(agent: Any, /, *args: Any, **kwargs: Any) -> None:
            if (last := tried("pydantic_ai", capability)) is not None:
                kwargs["capabilities"] = [*(kwargs.get("capabilities") or ()), last]
            original(agent, *args, **kwargs)

        return call

    if is_wanted("langchain"):
        tool_node = "langgraph.prebuilt.tool_node:ToolNode"
        patches.patch(f"{tool_node}._execute_tool_sync", around_tool)
        patches.patch(f"{tool_node}._execute_tool_async", around_async_tool)
    if is_wanted("pydantic_ai"):
        patches.patch("pydantic_ai.agent:Agent.__init__", with_capability)
    if is_wanted("openai_agents"):
        after(
            "agents.tool:FunctionTool.__post_init__",
            lambda tool: ours("openai_agents")._hook_in_place(hook("openai_agents"), tool),
        )
    if is_wanted("strands"):
        after(
            "strands.agent.agent:Agent.__init__",
            lambda agent: ours("strands")._add_hook(hook("strands"), agent),
        )
    if is_wanted("mcp"):
        after(
            "mcp.client.session:ClientSession.__init__",
            lambda session: ours("mcp")._instrument_session(session, hook("mcp.client")),
        )
        # Not a server of mcp 1, which starts a trace of its own, so a call would count twice.
        after(
            "mcp.server.mcpserver.server:MCPServer.__init__",
            lambda server: ours("mcp").instrument(server, config=config),
        )
