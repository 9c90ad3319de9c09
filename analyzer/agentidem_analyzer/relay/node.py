"""Leading Node's clients to the relay, with a script that each Node program loads first."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from .upstreams import LOOPBACK, Upstream, upstream_at
from .wire import Wire

# The script's stand-in for CONNECT, which gets no answer, as the client expects none.
_GREETING = re.compile(rb"\0([!-~]+)\n")


def variables(
    folder: Path, proxy: int, ports: Sequence[int], routing: Mapping[str, str]
) -> dict[str, str]:
    """Puts the script in that folder. `routing` has the variables that lead other clients here."""
    script = folder.absolute() / f"relay-{proxy}.cjs"
    ours = f"--require {json.dumps(str(script), ensure_ascii=False)}"
    relay = {"host": LOOPBACK, "proxy": proxy, "ports": ports, "option": ours, "routing": routing}
    source = Path(__file__).with_suffix(".cjs").read_text()
    script.write_text(f"const relay = {json.dumps(relay)};\n{source}")
    options = f"{os.getenv('NODE_OPTIONS', '')} {ours}".lstrip()
    return {"NODE_OPTIONS": options, "NODE_USE_ENV_PROXY": "1"}


def server_named_by(client: Wire) -> Upstream | None:
    """Where a connection to the proxy was meant to go, if the script has led it here."""
    if not (greeting := _GREETING.match(client.peek())):
        return None
    client.skip(greeting.end())
    return upstream_at(f"https://{greeting[1].decode()}")
