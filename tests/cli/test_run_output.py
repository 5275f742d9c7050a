"""What a run shows by default, and what `--verbose` adds."""

import logging
import subprocess

import pytest
from runs import COMMAND, add, run_options

from opledger.cli.options import DEFAULT_STORE
from opledger.cli.progress import showing_progress
from opledger.cli.run import print_summary
from opledger.core.finding import Finding
from opledger.flows import collect
from opledger.tasks.running.request import Request, Summary

ERRORS = [Finding("case", "error", "raised", f"broken{number}") for number in range(8)]
NOISY = [Finding("noise", "warning", "spreads", f"noisy{number}") for number in range(5)]
OTHERS = [Finding("change", "warning", "is slower", "changed"), Finding("neighbours", "info", "repeated", "spike")]


@pytest.fixture
def printed(capsys):
    def print_run(cases, findings, store=DEFAULT_STORE, verbose=False):
        summary = Summary("id", "local", "stack", "database", "snapshot", cases, 0, {"SwiGlu": cases}, findings)
        print_summary(summary, store, incremental=False, verbose=verbose)
        return capsys.readouterr().out

    return print_run


def test_a_good_run_ends_with_its_verdict_and_the_next_step(printed):
    assert printed({"ok": 3}, []).splitlines() == [
        "run: id",
        "database: database",
        "ok: 0 errors, 0 warnings; cases: 3 ok",
        "next: `opledger report` shows the results on one page",
    ]


def test_the_next_steps_follow_from_what_went_wrong_and_name_the_store(printed):
    text = printed({"failed": 8, "suspect": 1, "deferred": 2}, ERRORS, store="my store")
    assert "\nfailed: 8 errors, 0 warnings; cases: 8 failed, 1 suspect, 2 deferred\nnext: mend the errors" in text
    assert "next: 2 cases did not fit the budget" in text
    assert "next: `opledger accept --store 'my store'`" in text


def test_repeated_warnings_are_counted_and_no_error_is_hidden(printed):
    findings = [*NOISY, *ERRORS, *OTHERS]
    quiet, verbose = (printed({"ok": 3}, findings, verbose=each) for each in (False, True))

    assert [each for each in findings if each.place in quiet] == [NOISY[0], *ERRORS, OTHERS[0]]
    assert "more warnings: 4 [noise]; --verbose" in quiet
    assert [each for each in findings if each.place in verbose] == findings
    assert ("SwiGlu" in quiet, "SwiGlu" in verbose) == (False, True)


@pytest.mark.parametrize(("hide_repeats", "warnings"), [(True, 1), (False, 3)])
def test_a_warning_that_is_logged_again_and_again_shows_once(capsys, monkeypatch, hide_repeats, warnings):
    monkeypatch.setattr(logging.getLogger("opledger"), "propagate", True)
    log = logging.getLogger("opledger.test")
    with showing_progress(hide_repeats):
        for line in range(3):
            log.warning("line %d is damaged", line)
            log.error("the host is lost")
        log.warning("the store is away")

    shown = capsys.readouterr().err
    assert [shown.count(words) for words in ("is damaged", "is lost", "is away")] == [warnings, 3, 1]
    assert ("repeated warnings hidden: 2; --verbose" in shown) == hide_repeats


def test_a_run_says_that_it_does_not_read_the_configuration_beside_it_unasked(opledger, monkeypatch):
    # The budget is refused before any server is asked. Naming one saves starting the embedded one.
    monkeypatch.setenv("PREFECT_API_URL", "unused")
    opledger("init")
    told = [
        "is not read" in opledger("run", "--budget", "?", *more).err for more in ((), ("--config", "opledger.yaml"))
    ]
    assert told == [True, False]


def test_prefect_neither_stores_a_runs_configuration_nor_warns_of_its_workloads(tmp_path, recwarn):
    (tmp_path / "config.yaml").write_text("workloads: {chat: {model: chat}}\nclusters: {local: {suites: quick}}")
    request = Request(str(tmp_path / "store"), tmp_path / "config.yaml")
    recwarn.clear()

    assert collect.run.serialize_parameters({"request": request}) == {"request": "<Request>"}
    assert [str(each.message) for each in recwarn if each.category is UserWarning] == []


@pytest.mark.services
@pytest.mark.parametrize("verbose", [[], ["--verbose"]])
def test_prefects_logs_show_only_with_verbose(prefect, tmp_path, verbose):
    options = [each for each in run_options(tmp_path, [add(64)]) if each != "--json"]
    done = subprocess.run([*COMMAND, "run", *options, *verbose], cwd=tmp_path, capture_output=True, text=True)

    assert (done.returncode, "measuring 1/1" in done.stderr, "cases: 1 ok\nnext: " in done.stdout) == (0, True, True)
    assert ("Flow run" in done.stderr) == bool(verbose)
