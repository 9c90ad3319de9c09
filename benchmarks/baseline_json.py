"""Count duplicated successful writes in OTLP JSON lines with the standard library."""

import json
import sys
from collections import defaultdict
from pathlib import Path


def count_duplicates(path: str) -> int:
    """Count (name, identity) pairs written successfully by more than one span."""
    writes: defaultdict[tuple[str, str], set[tuple[str, str]]] = defaultdict(set)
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
                            identity = attributes["agentidem.operation.identity"]
                            writes[name, identity].add((span["traceId"], span["spanId"]))
    return sum(len(spans) > 1 for spans in writes.values())


if __name__ == "__main__":
    print(count_duplicates(sys.argv[1]))
