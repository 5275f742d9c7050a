"""The configuration file's schema. `make reference` copies each key's docstring and default into docs/reference.md."""

import difflib
import re
from typing import Annotated, Any, Literal
from zoneinfo import available_timezones

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr

from opledger.collectors.operators.engine import EngineName, Launch
from opledger.core.errors import InputError
from opledger.core.stack import DeviceKind, Stack, is_safe_name
from opledger.core.topology import require_bounded
from opledger.documents.durations import Age, Duration, Retention
from opledger.documents.fractions import Fraction, Limit, PositiveFraction
from opledger.documents.strict_yaml import OneOrMore, Schema
from opledger.documents.workloads import WorkloadSettings


def _stack_name(text: str) -> str:
    try:
        return str(Stack.parse(text))
    except InputError as error:
        raise ValueError(str(error)) from None


def _host_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.:@-]*", text):
        raise ValueError(f"{text!r} is not a host name; write it like node1 or user@node1")
    return text


def _pool_name(text: str) -> str:
    if not is_safe_name(text) or text.lower().startswith("prefect"):
        raise ValueError("a work pool's name may hold only letters, digits and _ . + -, and not start with prefect")
    return text


def _time_zone(text: str) -> str:
    if text != "UTC" and text not in (known := available_timezones()):
        close = difflib.get_close_matches(text, known, n=1)
        raise ValueError(f"{text!r} is not a time zone; write it like {close[0] if close else 'Asia/Shanghai'}")
    return text


def _variables(value: Any) -> Any:
    # The usual message would quote the value, which may be a secret.
    if not isinstance(value, dict) or any(isinstance(each, dict | list) for each in value.values()):
        raise ValueError("should be `NAME: value` lines")
    return value


def _urls(value: Any) -> Any:
    # The usual message would quote the URL, which holds a secret.
    urls = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) and "://" in each for each in urls):
        raise ValueError('should be a list of Apprise URLs, each in quotes, such as ["json://HOST/PATH"]')
    return [each.strip() for each in urls]


def _rounds(count: int) -> int:
    if count not in (1, 3, 5, 7, 9):
        raise ValueError(f"should be 1, 3, 5, 7 or 9, but is {count}")
    return count


def _grid(sizes: list[int]) -> list[int]:
    require_bounded(sizes)
    return sizes


# On one host.
_MOST_DEVICES = 4096

_Pool = Annotated[str, AfterValidator(_pool_name)]


class Measuring(Schema):
    """The `measure` key: how cases are timed. Durations are in seconds."""

    mode: Literal["event", "kernel"] | None = None
    """`event`: device events, or a CPU's clock. `kernel`: a profiler. Default: `kernel` on an NPU, else `event`."""
    profiler: Literal["msprof", "torch_npu"] = "msprof"
    """The profiler of `kernel` mode."""
    profiled_calls: Annotated[int, Field(ge=3, le=1000)] = 20
    """Calls timed for each case in `kernel` mode, from 3 to 1,000."""
    # A model's weights do not stay in the cache; docs/validation.md compares the two.
    cache: Literal["hot", "cold"] = "cold"
    """`cold` evicts the last-level cache before each sample, and `hot` does not."""
    launch: Launch | None = None
    """As `--launch`."""
    kv_lengths: Literal["even", "uneven"] = "even"
    """`uneven` spreads a batch's `even` cached lengths from half to 1.5 times their mean."""
    routing: Literal["balanced", "uniform", "skewed"] = "uniform"
    """Tokens go to the experts in turn, at random, or to the n-th with odds of 1/n."""
    precision: PositiveFraction = 0.02
    """Sampling stops once the median is known this closely."""
    max_sampling_time: Duration = 1.0
    """The longest sampling of one case."""
    repeats: Annotated[int, AfterValidator(_rounds)] | None = None
    """Rounds for each case, whose middle time counts: 1, 3, 5, 7 or 9. Default: 1, or 5 for up to 200 cases of an
    engine on a CPU. A budget repeats nothing."""
    max_spread: Annotated[Limit, Field(gt=0)] = 0.25
    """A case whose interquartile range exceeds this share of its median is measured again."""
    max_uncertainty: Annotated[Limit, Field(gt=0)] = 0.5
    """A median that is still less certain is held back."""
    case_timeout: Duration = 300.0
    """For one case, with its inputs and reference."""
    startup_timeout: Duration = 300.0
    """For a host to answer, and a worker to join its group."""
    export_timeout: Duration = 900.0
    """For the profiler to export one capture."""
    device_wait: Duration = 6 * 3600.0
    """For another run to release the devices."""

    def profiles(self, kind: DeviceKind) -> bool:
        """Whether a profiler times the cases on this kind of device. By default it does so on an NPU only."""
        return self.mode == "kernel" if self.mode else kind == "npu"


class Collecting(Schema):
    """The `collect` key: the timeouts and retries of a cluster's nightly run. Durations are in seconds."""

    timeout: Duration = 6 * 3600.0
    """For all of a cluster's stacks and retries. Each stack's budget is 90% of an equal share of the time left."""
    worker_wait: Duration = 1800.0
    """For a worker to start the run, apart from waiting behind the cluster's other runs."""
    silence: Duration = 600.0
    """A run that sends no heartbeat for this long counts as crashed."""
    retries: Annotated[NonNegativeInt, Field(le=100)] = 2
    """Further attempts at each stack, and at publishing."""
    retry_delay: Duration = 300.0
    """The wait before each."""


class Nightly(Schema):
    cron: str | None = "0 1 * * *"
    """When a night starts. `null` leaves only manual runs."""
    timezone: Annotated[str, AfterValidator(_time_zone)] = "UTC"
    """The schedule's zone, such as `Asia/Shanghai`."""
    store: str = "opledger-store"
    """A directory or an s3:// URL. Only `serve` and `deploy` read it."""
    reports: str | None = None
    """The directory for the nights' reports, on the machine that publishes. Default: `reports` in the store, or in an
    s3:// store's working copy."""
    work_pool: _Pool = "opledger"
    """The Prefect pool that runs nights."""
    max_lateness: Duration = 2 * 3600.0
    """A scheduled night that would begin later is skipped, and fails."""


class Job(Schema):
    """The `job` key: the file that a night submits, and how many seconds the nodes of a job wait for each other."""

    sbatch: str | None = None
    """A batch script for a night to submit. It must pass `"$@"` on to `opledger run --join`."""
    kubectl: str | None = None
    """Or a manifest with one Job, of Kubernetes or Volcano, whose name no other cluster has."""
    join_timeout: Duration = 180.0
    """How long a job's nodes wait for each other."""


class PeakRates(Schema):
    tera_ops: PositiveFloat
    """10^12 operations a second."""
    memory_gb_s: PositiveFloat
    """Memory bandwidth, in GB/s."""
    link_gb_s: PositiveFloat | None = None
    """Link bandwidth, in GB/s."""


class Environment(Schema):
    """One software stack on a cluster. Keys that it does not set are inherited from the cluster."""

    stack: Annotated[str, AfterValidator(_stack_name)] | None = None
    """`DEVICE/framework/version`. A run stops if the hosts have another, though a CPU or an unknown NPU may take any
    device name. Default: detected."""
    python: str | None = None
    """The worker's interpreter, with Python 3.10+ and torch. Default: opledger's own, or `python3` with `hosts` or
    `prefix`."""
    engine: EngineName | None = None
    """As `--engine`."""
    prefix: list[str] | None = None
    """Words before the interpreter. They must pass standard input on, as `docker exec -i` does."""
    env: Annotated[dict[str, str], BeforeValidator(_variables), Field(repr=False)] = {}
    """The worker's environment variables."""


class HostEntry(Schema):
    name: Annotated[str, AfterValidator(_host_name)]
    """The SSH destination, which may also stand alone."""
    address: str | None = None
    """Where ranks reach the host. Default: its name."""


class Package(Schema):
    """The key of a simulator that is installed as a package: the interpreter that has it."""

    python: str | None = None
    """Its interpreter. Default: a checkout's `.venv/bin/python`, else opledger's own."""


class Checkout(Package):
    """The key of a simulator that runs from its source: a checkout of that, and the interpreter that runs it."""

    path: str | None = None
    """Its checkout."""


class Cluster(Environment):
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    """`npu`, `cuda` or `cpu`. `auto` takes the first of these that is there."""
    devices: Annotated[list[Annotated[int, Field(ge=0, lt=_MOST_DEVICES)]], Field(min_length=1)] | None = None
    """torch's device numbers on each host. Default: all, or two cores of a CPU, of which one runs operators."""
    hosts: list[Annotated[HostEntry, BeforeValidator(lambda h: {"name": h} if isinstance(h, str) else h)]] = []
    """A list of hosts. Default: this machine."""
    ssh: Annotated[list[str], Field(min_length=1)] = ["ssh"]
    """The SSH command, which must log in without a prompt."""
    job: Job = Job()
    """For a scheduler."""
    grid: Annotated[list[PositiveInt], Field(min_length=1), AfterValidator(_grid)] | None = None
    """The layout of ranks, outermost axis first. Default: an Atlas 800's own, else hosts by devices."""
    peak: PeakRates | None = None
    """A time that beats these is not published. Known for A2, A3, A100, H100, H200 and CPUs."""
    tolerate_health: OneOrMore[str] = []
    """`npu-smi` health states that only warn, such as `Warning`."""
    stacks: list[Environment] = []
    """Several environments on this hardware, which inherit what they do not set."""
    suites: OneOrMore[str] | None = None
    """Replaces the top level's suites, traces and workloads."""
    traces: OneOrMore[str] | None = None
    """Likewise."""
    workloads: OneOrMore[str] | None = None
    """Likewise, as names from the top level."""
    measure: Measuring = Measuring()
    """Overrides the top level's."""
    collect: Collecting = Collecting()
    """Overrides the top level's."""
    work_pool: _Pool | None = None
    """The Prefect pool whose worker reaches it. Default: `opledger-NAME`."""


class HistorySettings(Schema):
    """The `history` key: when a time is suspect, and when it is stale."""

    check: bool = True
    """Whether times are compared with their history, neighbours and other devices."""
    min_change: Annotated[Fraction, Field(gt=0, lt=1)] = 0.05
    """A smaller difference never counts."""
    max_age: Age = 30 * 86400.0
    """An incremental run measures older cases again."""
    canary: Fraction = 0.05
    """An incremental run also measures this share of the up-to-date cases' device time."""


class Keep(Schema):
    """The `keep` key: how many snapshots pruning leaves, and for how many seconds it leaves profiler captures."""

    snapshots: Annotated[int, Field(ge=2)] = 30
    """Snapshots and nights' reports, at least 2."""
    captures: Retention = 14 * 86400.0
    """Raw profiler captures. The unit is required."""


class Validating(Schema):
    """The `validation` key: whether a night runs the real engine too, and how far a prediction may be from it."""

    nightly: bool = False
    """Whether each night validates the workloads of every cluster with an `engine`. A miss fails that cluster."""
    tolerance: Limit = 0.1
    """As `--tolerance`."""
    duration: Duration = 5.0
    """As `--duration`."""


class Config(Schema):
    clusters: Annotated[dict[str, Cluster], Field(min_length=1)] = {"local": Cluster()}
    """Where to measure, by name. Default: this machine."""
    suites: OneOrMore[str] = []
    """Suites to measure when a command names nothing. Default: `quick`, unless there are traces or workloads."""
    traces: OneOrMore[str] = []
    """Traces, likewise."""
    workloads: dict[str, WorkloadSettings] = {}
    """Models, likewise, by name. Options override their keys."""
    tensorcast: Checkout = Checkout()
    """Where TensorCast is."""
    aiconfigurator: Package = Package()
    """Where aiconfigurator is."""
    frontier: Checkout = Checkout()
    """Where Frontier is."""
    measure: Measuring = Measuring()
    """How cases are timed."""
    history: HistorySettings = HistorySettings()
    """What is suspect or stale."""
    validation: Validating = Validating()
    """Comparing with the real engine."""
    keep: Keep = Keep()
    """What pruning leaves. Measurements are kept for ever."""
    nightly: Nightly = Nightly()
    """The schedule."""
    collect: Collecting = Collecting()
    """A night's timeouts and retries."""
    notify: Annotated[list[SecretStr], BeforeValidator(_urls)] = []
    """Apprise URLs to tell of a run or a night that needs attention."""
