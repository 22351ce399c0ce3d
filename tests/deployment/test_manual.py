"""The manual's links, commands and package lists match the source tree."""

import re
import runpy
import shlex

import pytest

from rpmsmith_cli.parser import create_parser
from tests.support.daemon import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"(?s)```.*?```")


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", CODE_BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_a_target():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in list_anchors(target), f"{page.name} links to {path}#{anchor}"


def test_every_example_command_parses():
    parser = create_parser()
    code = "\n".join(block for page in PAGES for block in CODE_BLOCK.findall(page.read_text()))
    commands = re.findall(r"(?m)^ *(?:\$ )?rpmsmith ([^>|\n]*)", code.replace("\\\n", ""))
    assert commands
    for command in commands:
        if "[" not in command:  # a synopsis has placeholders
            parser.parse_args(shlex.split(command, comments=True))


@pytest.mark.parametrize(("program", "table"), [("apt", "DEBIAN"), ("dnf", "FEDORA")])
def test_the_system_packages_are_those_of_the_install_script(program, table):
    packages = runpy.run_path(ROOT / "scripts/install.py")[table]["run"]
    assert f"sudo {program} install {packages}\n" in (ROOT / "docs/deploying.md").read_text()
