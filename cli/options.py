"""Options that several commands share, and what they mean."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from opledger.cli.output import log
from opledger.core.errors import InputError, OpledgerError

if TYPE_CHECKING:
    from opledger.collectors.jobs.leader import Leader
    from opledger.tasks.planning.models import ModelChoice

DEFAULT_STORE = "./opledger-store"
# What `init` writes. Only `serve` and `deploy` read it without being told to.
DEFAULT_CONFIG = Path("opledger.yaml")
SIMULATOR_NAMES = "tensorcast (the default), aiconfigurator or frontier"
_Value = TypeVar("_Value")

StoreOption = Annotated[str, typer.Option("--store", metavar="DIR|URL", help="A directory, or s3://BUCKET/PREFIX.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
ConfigOption = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="The clusters and settings.")]
ClusterOption = Annotated[str | None, typer.Option("--cluster", metavar="NAME", help="One of the configured clusters.")]
_PART = "DEVICE/framework/version, or any part of it that only one known stack has, in any letter case."
StackOption = Annotated[str, typer.Option("--stack", metavar="STACK", help=_PART)]
AnyStackOption = Annotated[str | None, typer.Option("--stack", metavar="STACK", help=_PART)]
ClusterStackOption = Annotated[
    str | None,
    typer.Option(
        "--stack",
        metavar="STACK",
        help="A whole name, or a part of a configured one; for plan, also of one in the store.",
    ),
]
SuitesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--suite",
        metavar="NAME|FILE",
        help="A suite, or a database to measure again. May be repeated. Default: the configuration's, else quick.",
    ),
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


def _text(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, help=meaning)


ModelsOption = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="DIR|NAME", help="A directory with a config.json, or a configured workload."),
]
TpOption = Annotated[
    str | None,
    _text(
        "SIZES",
        "Tensor parallelism, up to 1,024. For TP, DP and EP, a range means its ends and the powers of two between. "
        "Default: 1.",
    ),
]
DpOption = Annotated[str | None, _text("SIZES", "Data parallelism. Default: as fills the widest layout's devices.")]
EpOption = Annotated[
    str | None, _text("SIZES", "Expert parallelism, a divisor of TP times DP. Default: all those devices.")
]
BatchOption = Annotated[
    str | None,
    _text("SIZES", "Requests on each data-parallel rank, up to 4,096, as a number, list or range. Default: 1-32."),
]
ContextOption = Annotated[
    str | None, _text("SIZES", "A decode's cached tokens, or a prefill's prompt, up to 1024k. Default: 512-4096.")
]
PhaseOption = Annotated[str | None, _text("decode,prefill", "The phases of a step. Default: both.")]
QuantizationOption = Annotated[str | None, _text("none|w8a8", "Default: as config.json says, with fp8 taken as w8a8.")]
MtpOption = Annotated[str | None, _text("SIZES", "Tokens of multi-token prediction, up to 5. Default: 0.")]
BatchedTokensOption = Annotated[
    str | None, _text("N", "The most tokens in one prefill, at least the longest prompt. Default: four prompts.")
]
ImageOption = Annotated[
    str | None, _text("HxW", "One image in each prompt, up to 9999x9999 pixels. A context includes its tokens.")
]
StepErrorOption = Annotated[
    str | None, _text("FRACTION", "Stop at this error of a model's step; 0 measures all sizes. Default: 3%.")
]
SimulatorsOption = Annotated[
    list[str] | None,
    typer.Option("--simulator", metavar="NAME", help=f"Whose queries to answer: {SIMULATOR_NAMES}. May be repeated."),
]
EngineOption = Annotated[
    str | None, _text("vllm", "Use the engine that the cluster's `python` has, and its own kernels.")
]
LaunchOption = Annotated[
    str | None, _text("eager|graph", "How kernels start. Default: graph for an engine on a GPU or an NPU.")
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
