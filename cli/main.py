"""The `opledger` command. Commands import what they need when they run, so that `--help` is quick."""

import gc
import logging
import os
import signal
import sys
import threading
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from opledger.cli import captures, database, doctor, ledger, nightly, plan, query, run, show, validate
from opledger.cli.output import PrintableRecord, log, print_json
from opledger.core.errors import OpledgerError

# Seconds that the interpreter gets to shut down after a command, before the process is ended by force.
_EXIT_SECONDS = 5
# New objects between garbage collections. At Python's default of 700, collecting slows importing Prefect and pandas.
_GC_THRESHOLD = 100_000

# Every command, under what its user is doing, in the order of `--help` and of docs/reference.md.
GROUPS = {
    "Measure": ("run", "plan", "doctor"),
    "Measure every night": ("init", "serve", "deploy"),
    "See what happened": ("report", "diff", "runs", "query"),
    "Check a result": ("validate", "verify", "check", "derive"),
    "Feed a simulator": ("publish", "pull", "export", "mapping"),
    "Bring in what you have": ("import", "merge"),
    "Correct a result": ("accept", "retract", "rollback"),
}


class _GroupedCommands(TyperGroup):
    """Typer has groups only in its boxed help, which takes the brackets in a help text for markup."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in GROUPS.items():
            with formatter.section(title):
                # Without a limit, the short help is the whole first sentence.
                rows = [(name.ljust(width), self.commands[name].get_short_help_str(sys.maxsize)) for name in names]
                formatter.write_dl(rows)


app = typer.Typer(
    cls=_GroupedCommands,
    epilog="Begin with `opledger run`, which measures this machine. `opledger COMMAND --help` has the options.",
    help="Measure operators and collectives, and publish the databases that simulators read.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (run, plan, validate, database, ledger, query, show, captures, doctor, nightly):
    app.add_typer(module.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"opledger {version('opledger')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    """Declares the options that stand before a command."""


def main() -> None:
    try:
        app(prog_name="opledger")
    except OpledgerError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)


def script() -> None:
    """The console script: `main`, with the settings that concern the whole process. SIGTERM acts like Ctrl-C."""
    gc.set_threshold(_GC_THRESHOLD)
    logging.setLogRecordFactory(PrintableRecord)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except SystemExit as ending:
        # At exit Prefect waits without limit to hand its events to a server that may have gone away.
        sys.stdout.flush()
        deadline = threading.Timer(_EXIT_SECONDS, os._exit, [ending.code or 0])
        deadline.daemon = True
        deadline.start()
        raise


def _fail(message: str, status: int) -> None:
    log.print(f"error: {message}", style="red")
    if "--json" in sys.argv:
        print_json({"ok": False, "error": message})
    sys.exit(status)
