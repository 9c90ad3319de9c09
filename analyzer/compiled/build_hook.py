"""Adds the compiled module to a wheel where cargo can build it. Otherwise it is pure Python."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_MODULE = "agentidem_analyzer/_compiled" + (".pyd" if os.name == "nt" else ".abi3.so")
_LIBRARIES = (".so", ".dylib", ".dll")
_BUILD_SECONDS = 900
_LOAD = """
import importlib.machinery, importlib.util, sys
loader = importlib.machinery.ExtensionFileLoader("_compiled", sys.argv[1])
importlib.util.module_from_spec(importlib.util.spec_from_loader("_compiled", loader))
"""


class NotBuiltError(Exception):
    """The message says why."""


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        in_source = Path(self.root, "analyzer", _MODULE)
        if version == "editable":
            in_source.unlink(missing_ok=True)  # one from older code must not outlive a failed build
        try:
            library = _build(Path(self.root, "analyzer", "compiled"))
        except (NotBuiltError, OSError, subprocess.SubprocessError) as error:
            self.app.display_warning(f"agentidem-otel will be pure Python, and slower: {error}")
            return
        if version == "editable":
            shutil.copyfile(library, in_source)
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
        build_data["force_include"][library] = _MODULE


def _build(crate: Path) -> str:
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise NotBuiltError("this Python has no stable ABI")
    if (cargo := shutil.which("cargo")) is None:
        raise NotBuiltError("cargo was not found")
    command = [cargo, "build", "--release", "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, cwd=crate, stdout=subprocess.PIPE, timeout=_BUILD_SECONDS)
    messages = [json.loads(line) for line in built.stdout.splitlines() if line.startswith(b'{"')]
    ours = (each for each in messages if each.get("target", {}).get("name") == "_compiled")
    libraries = [x for each in ours for x in each.get("filenames", ()) if x.endswith(_LIBRARIES)]
    if built.returncode or not libraries:
        raise NotBuiltError("cargo could not build its compiled module")
    if subprocess.run([sys.executable, "-c", _LOAD, libraries[0]]).returncode:
        raise NotBuiltError("this Python cannot load what cargo built")
    return str(libraries[0])
