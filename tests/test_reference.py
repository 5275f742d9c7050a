"""docs/reference.md is what the code says of itself."""

import re
import runpy
from pathlib import Path

import pytest
from typer.main import get_command

from opledger.cli.main import app
from opledger.documents.workloads import WorkloadSettings
from opledger.simulators.registry import SIMULATORS
from opledger.tasks.config_schema import Config

CHECKOUT = Path(__file__).parents[1]
PAGE = (CHECKOUT / "docs/reference.md").read_text(encoding="utf-8")
COMMANDS = get_command(app).commands


def quoted_in(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return {word for span in re.findall(r"`([^`]+)`", section) for word in re.split(r",? ", span)}


def test_the_page_is_not_stale():
    generator = runpy.run_path(str(CHECKOUT / "docs/generate_reference.py"))
    assert generator["render"]() == PAGE, "run `make reference`"


def test_it_has_every_option_and_setting():
    options = (each for command in COMMANDS.values() for each in command.params if each.param_type_name == "option")
    schema = Config.model_json_schema()

    assert {each.opts[0] for each in options if not each.hidden} <= quoted_in("Commands") | quoted_in("Options")
    assert {key for each in (schema, *schema["$defs"].values()) for key in each["properties"]} <= quoted_in("Settings")


def test_its_variables_are_those_that_the_source_reads():
    folders = (path.resolve() for path in (CHECKOUT / ".typing/opledger").iterdir() if path.is_dir())
    source = "".join(path.read_text(encoding="utf-8") for folder in folders for path in folder.rglob("*.py"))
    read = {*re.findall(r'"(OPLEDGER_\w+)"', source), *(f"OPLEDGER_{name.upper()}_PYTHON" for name in SIMULATORS)}
    assert {word for word in quoted_in("Variables") if word.startswith("OPLEDGER_")} == read


@pytest.mark.parametrize("key", sorted(WorkloadSettings.model_fields.keys() - {"model"}))
def test_a_workloads_key_has_an_option_whose_help_gives_its_true_default(key):
    (option,) = (each for each in COMMANDS["run"].params if each.name == key)
    settings = WorkloadSettings(model="model")
    for stated in re.findall(r"Default: (\d\S*)\.$", option.help):
        assert settings.with_options({key: stated}) == settings
