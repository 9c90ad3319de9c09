"""The package as users get it: outside the checkout, from a wheel and from git."""

import os
import shutil
import subprocess
import sys

import pytest

from docs.snippets import follow
from integration.binaries import require
from support import ROOT


def path_with(cargo, folder):
    """PATH with this machine's cargo, with none, or with one that fails."""
    if cargo == "real":
        require("cargo")
        return os.environ["PATH"]
    folder.mkdir()
    (folder / "git").symlink_to(require("git"))
    if cargo == "failing":
        (folder / "cargo").write_text("#!/bin/sh\necho 'error: no toolchain' >&2\nexit 1\n")
        (folder / "cargo").chmod(0o755)
    others = [x for x in os.get_exec_path() if not shutil.which("cargo", path=x)]
    return os.pathsep.join([str(folder), *others])


@pytest.mark.parametrize(
    ("origin", "cargo"), [("wheel", "real"), ("wheel", "failing"), ("git", "absent")]
)
def test_the_readme_leads_from_an_empty_folder_to_a_finding_in_the_report(tmp_path, origin, cargo):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip = [tmp_path / "env/bin/pip", "--quiet"]
    env = os.environ | {"PATH": path_with(cargo, tmp_path / "bin"), "AGENTIDEM_PURE_PYTHON": ""}
    package = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True, env=env)
        [package] = tmp_path.glob("*.whl")
        assert ("-cp311-abi3-" if cargo == "real" else "-py3-none-any") in package.name
    subprocess.run([*pip, "install", "--no-compile", package], check=True, env=env)
    version = subprocess.check_output([tmp_path / "env/bin/agentidem-otel", "version"], env=env)
    assert (b"analyzer: compiled" if cargo == "real" else b"analyzer: pure Python") in version
    assert len(list(tmp_path.glob("env/lib/*/site-packages/agentidem_*/py.typed"))) == 2

    folder = tmp_path / "empty"
    folder.mkdir()
    follow(ROOT / "README.md", folder, tmp_path / "env/bin")
    assert "refund(pay_42) took effect 2 times" in (folder / "report.html").read_text()
