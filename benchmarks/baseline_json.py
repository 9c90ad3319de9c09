"""Count duplicated successful writes in OTLP JSON lines with the standard library."""

import json
import sys
from collections import defaultdict
from pathlib import Path


def count_duplicates(path: str) -> int:
    """Count the (name, identity) pairs whose successful writes made more than one effect."""
    effects: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    with Path(path).open(encoding="utf-8") as lines:
        for line in lines:
            for resource in json.loads(line).get("resourceSpans", []):
                for scope in resource.get("scopeSpans", []):
                    for span in scope.get("spans", []):
                        attributes = {
                            item["key"]: item["value"].get("stringValue")
                            for item in span.get("attributes", [])
                        }
                        if (
                            attributes.get("agentidem.operation.kind") == "WRITE"
                            and attributes.get("agentidem.operation.status") == "SUCCESS"
                        ):
                            name = attributes["agentidem.operation.name"]
                            identity = attributes["agentidem.operation.identity_hash"]
                            effects[name, identity].add(
                                attributes.get("agentidem.operation.effect_id")
                                or attributes.get("agentidem.operation.idempotency_key")
                                or span["traceId"] + span["spanId"]
                            )
    return sum(len(made) > 1 for made in effects.values())


if __name__ == "__main__":
    print(count_duplicates(sys.argv[1]))
