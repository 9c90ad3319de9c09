"""The package as users get it: outside the checkout, from a wheel and from git."""

import subprocess
import sys
import textwrap

import pytest

from cli.conftest import AGENT
from support import ROOT


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_command_tests_an_agent_in_the_current_folder(tmp_path, origin):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip = [tmp_path / "env/bin/pip", "--quiet"]
    package = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-compile", package], check=True)
    (tmp_path / "shop.py").write_text(textwrap.dedent(AGENT))
    words = [tmp_path / "env/bin/agentidem-otel", "test", "shop:naive"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert "refund(p1) took effect 2 times" in done.stdout
    assert len(list(tmp_path.glob("env/lib/*/site-packages/agentidem_*/py.typed"))) == 2
