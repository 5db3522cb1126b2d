"""Headroom, installed as a user would, forwards with no help from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from dispatcher.lab import Dispatcher

CHECKOUT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(600)  # pip may have to download


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Both tests use it, so that the dependencies are installed once."""
    path = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", path], check=True)
    return path


def pip(environment, *arguments):
    subprocess.run([environment / "bin/pip", "--quiet", *arguments], check=True, cwd=environment)


def wheel(environment):
    pip(environment, "wheel", "--no-deps", CHECKOUT)
    return next(environment.glob("headroom_lb-*.whl"))


def git_url(environment):
    return f"git+file://{CHECKOUT}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_forwards(environment, site, package):
    pip(environment, "uninstall", "--yes", "headroom-lb")
    pip(environment, "install", "--no-compile", package(environment))
    site.serve_echo()
    config, executable = site.config(site.service()), environment / "bin/headroom"

    Dispatcher(site.node, config, executable=executable, env={"PYTHONPATH": ""}).start()

    for udp in False, True:
        assert site.connect(udp=udp).echo(b"installed") == b"installed"
