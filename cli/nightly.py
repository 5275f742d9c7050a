"""`opledger init`, `deploy` and `serve`."""

import os
import shlex
import signal
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opledger.cli.options import DEFAULT_CONFIG, JsonOption
from opledger.cli.output import log, out, print_json
from opledger.core.errors import InputError
from opledger.documents.paths import user_path

if TYPE_CHECKING:
    from opledger.tasks.nightly.setup import Setup

commands = typer.Typer()

_ConfigOption = Annotated[Path | None, typer.Option("--config", metavar="FILE", help=f"Default: {DEFAULT_CONFIG}.")]
_StoreOption = Annotated[
    str | None, typer.Option("--store", metavar="DIR|URL", help="Default: the configuration's nightly.store.")
]


@commands.command()
def init(
    path: Annotated[Path, typer.Argument(metavar="[FILE|DIR]", help="Where to write it.")] = DEFAULT_CONFIG,
    services: Annotated[bool, typer.Option("--services", help="Also write prefect.env and systemd units.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a commented configuration."""
    path = path / DEFAULT_CONFIG if path.is_dir() or not path.suffix else path
    extras = ("prefect.env", "opledger-server.service", "opledger-worker@.service") if services else ()
    sources = {path: DEFAULT_CONFIG.name} | {path.with_name(name): name for name in extras}
    missing = [each for each in sources if not each.exists()]
    if not missing:
        raise InputError(f"{path} already exists; remove it, or name another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    for each in missing:
        # The server's password goes into prefect.env.
        each.touch(mode=0o600 if each.suffix == ".env" else 0o666, exist_ok=False)
        each.write_bytes(files("opledger.deployments").joinpath(sources[each]).read_bytes())
    if as_json:
        print_json({"ok": True, "config": str(path), "written": list(map(str, missing))})
        return
    for each in sources:
        out.print(f"{'wrote' if each in missing else 'kept'} {each}")
    option = f"--config {shlex.quote(str(path))}"
    out.print(f"measure once with `opledger run {option}`, or every night with `opledger serve {option}`")


@commands.command()
def deploy(
    config: _ConfigOption = None,
    store: _StoreOption = None,
    only_print: Annotated[bool, typer.Option("--print", help="Print the prefect.yaml, and change nothing.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Make Prefect's work pools and deployments match the configuration."""
    from opledger.flows.server import configure_prefect, prefect_api

    setup = _setup(config, store)
    configure_prefect()
    from prefect.settings import get_current_settings

    from opledger.flows.deploy import Deployments

    deployments = Deployments(setup)
    if only_print:
        text = deployments.prefect_file()
        return print_json({"ok": True, "prefect_file": text}) if as_json else typer.echo(text, nl=False)
    if not get_current_settings().api.url:
        log.print("PREFECT_API_URL is not set, so this goes to the local database that `prefect server start` uses")
    with prefect_api():
        removed = deployments.apply()
    if as_json:
        made = {"deployments": deployments.names, "pools": deployments.pools}
        return print_json({"ok": True, "store": setup.store, **made, "removed": removed})
    for name in deployments.names:
        out.print(f"deployed {name}")
    for name in removed:
        out.print(f"removed {name}")
    out.print(f"{_schedule(setup)}\neach pool needs a worker:")
    for pool in deployments.pools:
        out.print(f"  prefect worker start --type process --pool {pool}")


@commands.command()
def serve(
    config: _ConfigOption = None,
    store: _StoreOption = None,
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="Prefect's port, on loopback.")] = 4200,
) -> None:
    """Run the schedule on this machine: a Prefect server, the deployments, and every worker."""
    from opledger.flows.serve import Services

    setup = _setup(config, store)
    home = user_path(os.environ.get("PREFECT_HOME", "~/.prefect")).absolute() / "opledger-serve"
    # A background job starts with SIGINT ignored. Workers stop by sending it to themselves, so they must not inherit
    # that.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.default_int_handler)
    try:
        with Services(home, port) as services:
            from opledger.flows.deploy import Deployments
            from opledger.flows.watch import NightWatch

            deployments, address = Deployments(setup), services.address
            log.print("starting Prefect's server")
            services.start_server()
            deployments.apply()
            out.print(f"{_schedule(setup)}\nPrefect's UI: {address}, with the password in {services.password}")
            out.print(
                f"to collect now: PREFECT_API_URL={address}/api "
                f"PREFECT_API_AUTH_STRING=$(cat {shlex.quote(str(services.password))}) "
                "prefect deployment run opledger-nightly/manual"
            )
            services.work(deployments.pools, NightWatch(setup))
    except KeyboardInterrupt:
        log.print("stopped")


def _setup(config: Path | None, store: str | None) -> "Setup":
    from opledger.tasks.nightly.setup import Setup
    from opledger.tasks.notifying.delivery import unusable

    if config is None and not DEFAULT_CONFIG.exists():
        raise InputError(f"there is no {DEFAULT_CONFIG} here; `opledger init` writes one, and --config names another")
    setup = Setup.load(config or DEFAULT_CONFIG, store)
    # A mistyped URL would otherwise show only in the night that needs it.
    for finding in unusable(setup.configuration.config.notify):
        raise InputError(f"{finding.place}: {finding.message} ({setup.path})")
    return setup


def _schedule(setup: "Setup") -> str:
    nightly = setup.configuration.config.nightly
    return f"schedule: {f'{nightly.cron} ({nightly.timezone})' if nightly.cron else 'none'}\nstore: {setup.store}"
