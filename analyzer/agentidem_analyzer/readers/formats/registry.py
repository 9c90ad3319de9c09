"""What a JSON format must provide, and the list of them. All protobuf is taken for OTLP."""

from collections.abc import Collection, Iterable
from typing import Protocol

from ...model.records import Span
from ..read_state import ReadState
from . import any_agent, console, jaeger_json, otlp_json, zipkin


class Format(Protocol):
    """A way of writing spans down. A module that has these two functions is one.

    A *document* is a piece of the input that can be read alone: one JSON value. The rows of a
    store are read by `readers.stores`.
    """

    def matches(self, fields: Collection[str]) -> bool:
        """Whether a document with these top-level keys is in this format."""

    def read(self, document: bytes, state: ReadState, problems: list[str]) -> Iterable[Span]:
        """The spans that `state.prefilter` wants. All of its spans are added to `state.spans`.

        Why a part of the document is unreadable is appended to `problems`, at the latest when the
        spans have all been taken. If the whole is, the call itself raises `ProblemError`.
        """


# The first that matches a document reads it.
FORMATS: tuple[Format, ...] = (otlp_json, console, zipkin, jaeger_json, any_agent)
FORMAT_NAMES = (
    "OTLP (JSON or protobuf), Jaeger, Zipkin or console exporter output; an export of Phoenix, "
    "Langfuse, LangSmith, MLflow, any-agent or ClickHouse; or a table that [columns] in the config "
    "describes"
)
