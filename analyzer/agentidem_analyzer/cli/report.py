from pathlib import Path
from typing import Annotated

from typer import Argument

from . import options as shared


def report(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="A folder made by --bundle.")],
    as_json: shared.Json = False,
    out: shared.Out = None,
    fail_on: shared.FailOn = shared.Threshold.INCONCLUSIVE,
) -> None:
    """Verify a bundle, and render its report again."""
    from ..bundle import read_bundle
    from .outputs import Outputs

    outputs = Outputs(as_json=as_json, out=out, fail_on=fail_on)
    outputs.check(inputs=map(str, bundle.glob("*.json*")))
    outputs.finish(read_bundle(bundle))
