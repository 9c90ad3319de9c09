"""The `report` command: render a stored report again, or all that a state remembers."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

from . import options as shared


@shared.takes(output=shared.output_options(of_a_new_report=False))
def report(
    bundle: Annotated[
        Path,
        Argument(
            metavar="BUNDLE", help="A folder made by --bundle, or a file by --out or --state."
        ),
    ],
    output: dict[str, Any],
) -> None:
    """Render a JSON report or a verified bundle again, or all the findings of a state."""
    from agentidem_otel.contract.masking import mask_text

    from ..errors import InputError
    from ..model.masking import without_secrets
    from ..outputs import json
    from ..outputs.bundle import MANIFEST, REPORT, SPANS, read_bundle
    from ..outputs.text import visible
    from ..state import stored_report
    from ..state.database import is_a_database
    from ..suite.named import NAME
    from .outputs import Outcome, Outputs

    outputs = Outputs(**output)
    if is_a_database(bundle):
        outputs.prepare(inputs=[str(bundle)])
        outputs.finish(without_secrets(stored_report(bundle)))
    if bundle.is_file():
        stored = json.read(bundle)
        if not isinstance(stored, json.Suites):
            outputs.prepare(inputs=[str(bundle)])
            outputs.finish(without_secrets(stored))
        ended = [Outcome(name, without_secrets(each)) for name, each in stored.suites.items()]
        ended += (Outcome(name, error=visible(mask_text(x))) for name, x in stored.errors.items())
        # A suite's name becomes a part of its page's.
        if not ended or not all(NAME.fullmatch(each.name) for each in ended):
            raise InputError(f"{bundle} is not a report: its suites are missing or misnamed")
        outputs.prepare(inputs=[str(bundle)], suites=[each.name for each in ended])
        raise Exit(outputs.write_several(ended, None))
    outputs.prepare(inputs=map(str, (bundle / name for name in (MANIFEST, REPORT, SPANS))))
    outputs.finish(without_secrets(read_bundle(bundle)))
