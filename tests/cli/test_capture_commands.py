import json

import pytest
from synthetic_capture import STACK

from opledger.cli.main import main


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["opledger", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_check_exits_by_its_findings(prof, command):
    assert command("check", prof.root) == (0, "ok: 0 errors, 0 warnings\n")
    status, output = command("check", prof.root, "--expect", "communication", "--set", "ranks=4", "--json")
    report = json.loads(output)
    assert (status, report["ok"], [finding["check"] for finding in report["findings"]]) == (1, False, ["ranks"])


def test_import_says_what_it_kept_and_what_comes_next(prof, command, tmp_path):
    arguments = ("import", prof.root, "--stack", STACK, "--store", tmp_path / "store")
    status, output = command(*arguments)
    assert status == 0
    assert all(text in output for text in ("5 kernels (87.500 us)", "no tier", "opledger publish"))
    report = json.loads(command(*arguments, "--json")[1])
    assert (report["run_id"], report["already_imported"]) == (None, [str(prof.root)])
    assert json.loads(command(*arguments, "--grid", "[4, 8, 2]", "--world-size", 2, "--json")[1])["cases"] == {"ok": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--set", "ranks"], "NAME=VALUE"),
        (["check", "--expect", "comunication"], "did you mean communication"),
        (["import", "--stack", STACK, "--grid", "8,0"], "sizes of the axes"),
        (["import", "--stack", "A3"], "DEVICE/framework/version"),
    ],
)
def test_wrong_usage_exits_with_2(prof, command, arguments, message):
    status, output = command(*arguments, prof.root)
    assert status == 2
    assert message in output
