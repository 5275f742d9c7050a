"""Options that several commands share, and what they mean."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from opledger.cli.output import log
from opledger.core.errors import InputError, OpledgerError

if TYPE_CHECKING:
    from opledger.collectors.jobs.leader import Leader
    from opledger.tasks.planning.models import ModelChoice

DEFAULT_STORE = "./opledger-store"
SIMULATOR_NAMES = "tensorcast (the default), aiconfigurator or frontier"
_Value = TypeVar("_Value")

StoreOption = Annotated[str, typer.Option("--store", metavar="DIR|URL", help="The store.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
StackOption = Annotated[str, typer.Option("--stack", metavar="STACK", help="DEVICE/framework/version.")]
ConfigOption = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="The clusters and settings.")]
ClusterOption = Annotated[str | None, typer.Option("--cluster", metavar="NAME", help="One of the configured clusters.")]
AnyStackOption = Annotated[str | None, typer.Option("--stack", metavar="STACK", help="DEVICE/framework/version.")]
SuitesOption = Annotated[
    list[str] | None,
    typer.Option("--suite", metavar="NAME|FILE", help="A suite, or a database to measure again. Default: quick."),
]
TracesOption = Annotated[
    list[str] | None, typer.Option("--trace", metavar="FILE", help="A simulator trace. May be repeated.")
]
OperatorsOption = Annotated[
    list[str] | None, typer.Option("--operator", metavar="KERNEL", help="Only this kernel. May be repeated.")
]
IncrementalOption = Annotated[
    bool, typer.Option("--incremental", help="Only what is missing, stale, suspect or changed, and a canary.")
]
BudgetOption = Annotated[str | None, typer.Option(metavar="TIME", help="End within this time, such as 30m.")]

ModelsOption = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="DIR|NAME", help="A directory with a config.json, or a configured workload."),
]
TpOption = Annotated[
    str | None, typer.Option(metavar="SIZES", help="Tensor parallelism: a number, a list or a range. Default: 1.")
]
DpOption = Annotated[
    str | None, typer.Option(metavar="SIZES", help="Data parallelism. Default: as fills the widest layout's devices.")
]
EpOption = Annotated[str | None, typer.Option(metavar="SIZES", help="Expert parallelism. Default: over all devices.")]
BatchOption = Annotated[str | None, typer.Option(metavar="SIZES", help="Requests on each rank. Default: 1-32.")]
ContextOption = Annotated[
    str | None, typer.Option(metavar="SIZES", help="Cached tokens, or a prompt's length. Default: 512-4096.")
]
PhaseOption = Annotated[str | None, typer.Option(metavar="decode,prefill", help="Default: both.")]
QuantizationOption = Annotated[str | None, typer.Option(metavar="none|w8a8", help="Default: as config.json says.")]
MtpOption = Annotated[str | None, typer.Option(metavar="SIZES", help="Tokens predicted ahead. Default: 0.")]
BatchedTokensOption = Annotated[
    str | None, typer.Option(metavar="N", help="The most tokens in one prefill. Default: four prompts.")
]
ImageOption = Annotated[
    str | None, typer.Option(metavar="HxW", help="One image of so many pixels in each prompt, for a vision tower.")
]
StepErrorOption = Annotated[
    str | None,
    typer.Option(metavar="FRACTION", help="Stop at this error of a model's step; 0 measures all sizes. Default: 3%."),
]
SimulatorsOption = Annotated[
    list[str] | None,
    typer.Option("--simulator", metavar="NAME", help=f"Whose queries to answer: {SIMULATOR_NAMES}. May be repeated."),
]
EngineOption = Annotated[
    str | None,
    typer.Option(metavar="vllm", help="Use the engine that the cluster's `python` has, and its own kernels."),
]
LaunchOption = Annotated[
    str | None, typer.Option(metavar="eager|graph", help="Default: graph for an engine on a device that has graphs.")
]
JoinOption = Annotated[
    bool, typer.Option("--join", help="Run as one node of a scheduler's job. Nodes share OPLEDGER_JOB_SECRET.")
]

_MODEL_KEYS = ("tp", "dp", "ep", "batch", "context", "phase", "quantization", "mtp", "max_batched_tokens")


def parsed(option: str, text: str | None, parse: Callable[[str], _Value]) -> _Value | None:
    """An option's value, or None if it was not given. A refusal names the option."""
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None


def model_choice(
    names: list[str] | None, *values: str | None, simulators: list[str] | None = None, **others: str | None
) -> "ModelChoice":
    """`values` are those of the options above, from `--tp` to `--max-batched-tokens`, and `others` the rest by key."""
    from opledger.tasks.planning.models import ModelChoice

    given = dict(zip(_MODEL_KEYS, values, strict=True), **others)
    return ModelChoice(names or (), {key: value for key, value in given.items() if value is not None}, simulators or ())


@contextmanager
def joining(join: bool, config: Path | None, cluster: str | None, stack: str | None) -> Iterator["Leader | None"]:
    """Carries out `--join`. Only node 0 enters the block. The others serve it, and then exit with its status.

    They print nothing on stdout, because a scheduler may merge the output of all nodes.
    """
    if not join:
        yield None
        return
    from opledger.tasks.cluster.joining import Part
    from opledger.tasks.config import Configuration

    part = Part.from_environment()
    if part.place.spare:
        log.print("another task on this node takes part in the job, so this one ends")
        raise typer.Exit
    try:
        patience_s = Configuration.load(config).select_one(cluster, stack).cluster.job.join_timeout
        if part.place.rank:
            status, reason = part.follow(patience_s)
    except OpledgerError as error:
        if not part.place.rank:
            raise
        status, reason = error.exit_status, str(error)
    except KeyboardInterrupt:
        if not part.place.rank:
            raise
        status, reason = 130, "it was interrupted"
    if part.place.rank:
        log.print(f"node {part.place.rank}: {f'error: {reason}' if status else 'the job is done'}")
        raise typer.Exit(status)
    leader, status, reason = part.lead(patience_s), 1, "node 0 failed, and its output says why"
    try:
        yield leader
        status = 0
    except typer.Exit as ending:
        status, reason = ending.exit_code, "node 0 was interrupted" if ending.exit_code == 130 else reason
        raise
    except OpledgerError as error:
        status, reason = error.exit_status, str(error)
        raise
    finally:
        leader.end(status, reason if status else "")
