"""The journal also holds the spans of other instrumentations, which nobody has masked."""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan

from .. import attributes as attr
from ..contract.masking import mask_error
from ..contract.masking.stand_ins import masked_attributes, masked_event, masked_name
from .otlp_json import encode_line

# By `id`, since a resource is slow to hash: each resource, and what the journal shows of it.
_resources: dict[int, tuple[Resource, Resource]] = {}


def masked_line(span: ReadableSpan, given: Mapping[str, Any]) -> bytes:
    """The span, with these attributes. The app's other exporters get it unchanged."""
    scope, resource = span.instrumentation_scope, _masked_resource(span.resource)
    is_ours = scope is not None and scope.name == attr.TRACER_NAME
    name = span.name if is_ours else masked_name(span.name)
    said, attributes = span.status.description, masked_attributes(given)
    if name == span.name and not span.events and (is_ours or not said):
        return encode_line(span, attributes, resource)
    if span.dropped_attributes:
        attributes = BoundedAttributes(attributes=attributes)
        attributes.dropped = span.dropped_attributes
    masked = ReadableSpan(
        name=name,
        context=span.get_span_context(),
        parent=span.parent,
        resource=resource,
        attributes=attributes,
        events=[
            Event(x.name, masked_event(x.name, x.attributes or {}), x.timestamp)
            for x in span.events
        ],
        links=span.links,
        kind=span.kind,
        status=trace.Status(span.status.status_code, mask_error(said)) if said else span.status,
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=scope,
    )
    return encode_line(masked)


def _masked_resource(resource: Resource) -> Resource:
    """It may have the process's command line."""
    if (known := _resources.get(id(resource))) is None:
        given = resource.attributes
        attributes = masked_attributes(given)
        known = resource, resource if attributes is given else Resource(attributes)
        if len(_resources) > 16:
            _resources.clear()
        _resources[id(resource)] = known
    return known[1]
