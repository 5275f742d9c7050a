"""What the stages know of a simulator. It turns a workload into cases, rows into files, and audits those files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from opledger.collectors.operators.catalogue import Catalogue
from opledger.collectors.operators.engine import Launching
from opledger.core.case import Case
from opledger.core.errors import OpledgerError
from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.core.topology import ClusterShape
from opledger.core.workload import Layout, ModelWorkload
from opledger.simulators.common.demand import Demand
from opledger.simulators.common.steps import StepModel
from opledger.storage.store import Store
from opledger.storage.workloads.reference_steps import ReferenceStep

# In an export, this file names its stack and simulator, and has its facts and the checksum of each other file.
EXPORT_RECORD = "opledger-export.json"

# The layouts in which each model is measured, by the workload's name.
LayoutsByModel = Mapping[str, Sequence[Layout]]
# Writes further files into a stack's directory of a new snapshot, and says what it finds.
Addition = Callable[[Stack, Path], Iterable[Finding]]


@dataclass(frozen=True)
class Installation:
    """Where the configuration says that a simulator is: its checkout, and the interpreter that runs it."""

    path: str | None = None
    python: str | None = None


@dataclass(frozen=True)
class Setting:
    """Where and how the cases will be measured."""

    store: Store
    shape: ClusterShape
    launching: Launching


@dataclass(frozen=True)
class Asked:
    """What one model, or all traces, ask for.

    With `steps`, a run chooses among the cases on their curves until the error is the `aimed` workload's, and checks
    that with the `held_out` cases. The curves of the kernels in `whole` are measured at every size.
    """

    demand: Demand
    aimed: ModelWorkload | None = None
    steps: StepModel | None = None
    held_out: Sequence[Case] = ()
    whole: Sequence[str] = ()


@dataclass(frozen=True)
class Audit:
    """`shares` has the part of a step that the reader took as measured, interpolated, guessed and free."""

    simulator: str
    steps: int
    shares: dict[str, float]
    findings: list[Finding]

    def to_json(self) -> dict[str, Any]:
        shares = {f"{source}_share": share for source, share in self.shares.items()}
        return {"simulator": self.simulator, "steps": self.steps} | shares


@dataclass(frozen=True)
class Export:
    """A simulator's files by their paths, and the `facts` that a user needs to name them to it."""

    files: dict[str, bytes]
    facts: dict[str, Any]
    findings: list[Finding] = field(default_factory=list)


class Incomplete(OpledgerError):
    """The ledger lacks rows that an export needs. The message names the command that measures them."""


@dataclass(frozen=True)
class Publication:
    """What an attempt to publish came to.

    `snapshot` is the current one, or None if nothing could be published. `rows` counts the rows of each stack that was
    written. It lacks a stack that an error stopped, and is empty while a rollback holds.
    """

    snapshot: str | None
    rows: dict[Stack, int]
    findings: list[Finding]

    def about(self, stack: Stack) -> Iterator[Finding]:
        """The findings on one stack and on the whole store. Another stack's error is only a warning to this one."""
        for finding in self.findings:
            if not finding.place or f"{finding.place}/".startswith(f"{stack}/"):
                yield finding
            elif finding.severity == "error":
                yield replace(finding, severity="warning") if stack in self.rows else finding


class Questions(ABC):
    """What one simulator will ask about some workloads. Building it refuses those that it cannot simulate."""

    @abstractmethod
    def layouts(self, shape: ClusterShape) -> LayoutsByModel: ...

    @abstractmethod
    def demands(self, setting: Setting) -> list[Asked]: ...

    def doubts(self, setting: Setting, asked: Sequence[Case], planned: Sequence[Case]) -> Iterable[Finding]:
        """What can be told before measuring of how the reader will confuse the `asked` cases with others."""
        return ()

    @abstractmethod
    def remember(self, setting: Setting) -> list[str]:
        """Leaves in the stack's rules what a publication must know of these workloads. Returns their files' names."""

    @abstractmethod
    def reference_steps(self, setting: Setting, timed: Sequence[Case]) -> Iterable[ReferenceStep]:
        """Each model's largest step of each phase and layout, and each trace, as sums over the `timed` cases."""

    @abstractmethod
    def prepare_audit(self, layouts: LayoutsByModel) -> float:
        """Does what need not wait for the rows, and returns the seconds to keep for the rest."""

    @abstractmethod
    def audit(self, store: Store, stack: Stack, layouts: LayoutsByModel) -> tuple[Audit | None, list[Finding]]:
        """Puts whole steps to the real reader of the published files, and holds its answers against the ledger.

        Also returns what was not audited. Raises SimulatorFailed if the reader does, and InputError if it is absent.
        """

    @abstractmethod
    def verify(self, directory: Path) -> Audit:
        """The same for the files in any directory."""

    @abstractmethod
    def commands(self, store: Store, shape: ClusterShape) -> list[str]:
        """The shell commands that simulate these workloads from the published files."""


class Simulator(ABC):
    """`name` is the simulator's word in options and settings, and `title` how it is written."""

    name: str
    title: str

    @abstractmethod
    def questions(self, where: Installation, catalogue: Catalogue, workloads: Sequence[ModelWorkload]) -> Questions: ...

    @abstractmethod
    def export(self, store: Store, stack: Stack, in_part: bool = False) -> Export:
        """The simulator's files, from the ledger and the rules alone.

        Raises Incomplete, unless `in_part` lets it leave out the workloads that lack rows and some have them.
        """


class DatabaseSimulator(Simulator):
    """The simulator in whose format the store's database is. Traces and adopted databases are its files too."""

    # The file that marks a stack's directory in a database, and the stack's rules that come from an adopted one.
    marker: ClassVar[str]
    adopted_rules: ClassVar[str]

    @abstractmethod
    def questions(
        self, where: Installation, catalogue: Catalogue, workloads: Sequence[ModelWorkload], traces: Sequence[Any] = ()
    ) -> Questions: ...

    @abstractmethod
    def is_named(self, where: Installation) -> bool:
        """Whether the configuration or the environment says where the simulator is. Traces do not need it."""

    @abstractmethod
    def read_trace(self, path: Path | str) -> Any:
        """A trace, which the stages only hand back."""

    @abstractmethod
    def resized(self, trace: Any, tokens: int | None, context: int | None, catalogue: Catalogue | None) -> Any: ...

    @abstractmethod
    def cases_in(
        self, database: Path, catalogue: Catalogue, setting: Setting
    ) -> tuple[list[Case], list[tuple[str, str]]]:
        """The cases of a database's rows, and a kernel with a reason for those that cannot be measured."""

    @abstractmethod
    def companions(self, cases: Iterable[Case], catalogue: Catalogue, setting: Setting) -> Iterable[Case]:
        """The cases to measure with another simulator's, so that the database answers no other size from those."""

    @abstractmethod
    def publish(self, store: Store, addition: Addition) -> Publication: ...

    @abstractmethod
    def shared_folder(self, directory: Path) -> str:
        """The path from a stack's directory to the tables that it shares with other stacks."""
