"""The package as users get it: outside the checkout, from a wheel and from git."""

import subprocess
import sys

import pytest

from docs.snippets import follow
from support import ROOT


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_readme_leads_from_an_empty_folder_to_a_finding_in_the_report(tmp_path, origin):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip = [tmp_path / "env/bin/pip", "--quiet"]
    package = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-compile", package], check=True)
    assert (tmp_path / "env/bin/agentidem-otel").is_file()
    assert len(list(tmp_path.glob("env/lib/*/site-packages/agentidem_*/py.typed"))) == 2

    folder = tmp_path / "empty"
    folder.mkdir()
    follow(ROOT / "README.md", folder, tmp_path / "env/bin")
    assert "refund(pay_42) took effect 2 times" in (folder / "report.html").read_text()
