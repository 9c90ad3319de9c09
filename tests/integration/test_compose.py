"""The compose file is only validated: that needs no Docker engine."""

import shutil
import subprocess

import yaml

from integration import binaries

FILE = binaries.CONFIGS / "compose.yaml"
SERVICES = yaml.safe_load(FILE.read_text())["services"]


def compose():
    if shutil.which("docker"):
        plugin = subprocess.run(["docker", "compose", "version"], capture_output=True, check=False)
        if plugin.returncode == 0:
            return ["docker", "compose"]
    return [binaries.require("docker-compose")]


def test_compose_accepts_it():
    words = [*compose(), "-f", FILE, "config", "--quiet"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_ports_are_published_on_loopback_only():
    hosts = {port.split(":")[0] for service in SERVICES.values() for port in service["ports"]}
    assert hosts == {"127.0.0.1"}


def test_each_variable_is_one_that_the_configs_read():
    for name, service in SERVICES.items():
        configs = [path.read_text() for path in binaries.CONFIGS.glob(f"{name}*.yaml")]
        assert configs
        for variable in service["environment"]:
            assert all(f"${{env:{variable}:-" in config for config in configs), variable
