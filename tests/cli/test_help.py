"""What `opledger` says of itself."""

import re
from importlib.metadata import version

from typer.main import get_command

from opledger.cli.main import GROUPS, app


def test_the_version_is_that_of_the_installed_package(opledger):
    result = opledger("--version")
    assert (result.status, result.out) == (0, f"opledger {version('opledger')}\n")


def test_the_help_lists_each_command_once_under_what_its_user_is_doing(opledger):
    result = opledger("--help")
    sections = re.findall(r"(?m)^(\w[\w ]+):\n((?:  .*\n)+)", result.out)
    listed = {title: tuple(re.findall(r"(?m)^  (\w+) ", lines)) for title, lines in sections if title != "Options"}

    assert (result.status, listed) == (0, GROUPS)
    assert sorted(name for names in listed.values() for name in names) == sorted(get_command(app).commands)
    assert "...\n" not in "".join(lines for _, lines in sections)
