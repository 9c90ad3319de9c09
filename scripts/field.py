"""Install each app of `examples/field`, test it, and compare its verdict with docs/field.md.

    python scripts/field.py [--keep FOLDER] [--confirm] [NAME...] [-- OPTIONS OF `test`]

An app gets an environment of its own, from its `requirements.txt` or `package.json`.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "examples/field"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "agentidem-otel/field")
_ROW = re.compile(r"^\| \[.*\]\(\.\./examples/field/([\w-]+)\) \|[^|]*\| (\w+) \|", re.MULTILINE)


def names() -> list[str]:
    return sorted(each.parent.name for each in FOLDER.glob("*/agentidem.toml"))


def published() -> dict[str, str]:
    return dict(_ROW.findall((ROOT / "docs/field.md").read_text()))


def installed(name: str) -> Path:
    """Its environment, which is made only once for each list of packages."""
    lists = [x for n in ("requirements.txt", "package.json") if (x := FOLDER / name / n).exists()]
    recipe = hashlib.sha256(b"".join(each.read_bytes() for each in lists)).hexdigest()[:12]
    home, uv = CACHE / f"{name}-{recipe}", [sys.executable, "-m", "uv", "--quiet"]
    if (home / "ready").exists():
        return home
    home.mkdir(parents=True, exist_ok=True)
    for each in lists:
        if each.suffix == ".txt":
            subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, home], check=True)
            install = ["pip", "install", "--compile-bytecode", "--python", str(home / "bin/python")]
            subprocess.run([*uv, *install, "--requirements", each], check=True)
        else:
            shutil.copy(each, home)
            quietly = ["--no-audit", "--no-fund", "--ignore-scripts", "--silent"]
            subprocess.run(["npm", "install", *quietly], cwd=home, check=True)
    (home / "ready").touch()
    return home


def prepared(name: str, folder: Path) -> dict[str, str]:
    """Copy the app's files there. Gives the variables under which its programs are found."""
    home = installed(name)
    shutil.copytree(FOLDER / name, folder, dirs_exist_ok=True)
    if (modules := home / "node_modules").exists() and not (folder / modules.name).exists():
        (folder / modules.name).symlink_to(modules)
    paths = [str(home / "bin"), str(modules / ".bin"), os.environ["PATH"]]
    env = {**os.environ, "PATH": os.pathsep.join(paths)}
    if "function" in tomllib.loads((folder / "agentidem.toml").read_text())["test"][name]:
        # It runs in the suite's own Python, as if both were installed together.
        env["PYTHONPATH"] = str(next(home.glob("lib/*/site-packages")))
    return env


def tested(name: str, folder: Path, options: Sequence[str] = ()) -> tuple[dict[str, Any], float]:
    """Its report, and the seconds that the suite took."""
    env, start = prepared(name, folder), time.monotonic()
    command = [sys.executable, "-m", "agentidem_analyzer", "test", name, "--json", *options]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode == 2:
        raise SystemExit(f"{name} could not be tested:\n{done.stderr}")
    (folder / "report.json").write_text(done.stdout)
    return json.loads(done.stdout), time.monotonic() - start


def is_confirmed(name: str, folder: Path) -> bool:
    """Whether its script, which uses nothing of ours, sees a duplicate."""
    env, script = prepared(name, folder), FOLDER / f"confirm/{name}.py"
    return subprocess.run([sys.executable, script], cwd=folder, env=env).returncode == 0


def main() -> None:
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names()))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the reports here")
    parser.add_argument(
        "--confirm", action="store_true", help="run the scripts in confirm/ instead"
    )
    given, expected, differ = parser.parse_args(words[:end]), published(), []
    with nullcontext(given.keep) if given.keep else tempfile.TemporaryDirectory() as folder:
        for name in given.names or names():
            if given.confirm:
                has_a_script = (FOLDER / f"confirm/{name}.py").exists()
                differ += [name] * (has_a_script and not is_confirmed(name, Path(folder, name)))
                continue
            report, seconds = tested(name, Path(folder, name), words[end + 1 :])
            cases = len(report["results"])
            print(f"{name:24} {report['safety']:13} {cases:3} cases {seconds:4.0f} s", flush=True)
            differ += [name] * (report["safety"] != expected.get(name))
    if differ:
        raise SystemExit(f"docs/field.md says otherwise of {', '.join(differ)}")


if __name__ == "__main__":
    main()
