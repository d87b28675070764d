"""`make test-oldest` has to install exactly the lower bounds that the package declares."""

import re

from packaging.version import Version

from support.manual import ROOT


def versions(pattern, text):
    """The lowest of each name."""
    found = [(name, Version(number)) for name, number in re.findall(pattern, text, re.MULTILINE)]
    return dict(sorted(found, reverse=True))


def test_the_oldest_environment_pins_the_declared_bounds():
    project = (ROOT / "pyproject.toml").read_text()
    bound = r'"([\w-]+)>=([\d.]+)"'
    core = versions(bound, re.search(r"^dependencies = \[.*?^\]", project, re.DOTALL | re.MULTILINE)[0])
    bounds = versions(bound, project)
    pins = versions(r"^([\w-]+)==([\d.]+)", (ROOT / "constraints-oldest.txt").read_text())
    assert core.keys() <= pins.keys()
    assert {name: bounds.get(name, pin) for name, pin in pins.items()} == pins
    python = re.search(r'requires-python = ">=(.+)"', project)[1]
    assert f"OLDEST_VERSION := {python}\n" in (ROOT / "Makefile").read_text()
