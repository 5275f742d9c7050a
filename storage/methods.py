"""Choosing the method and the cluster whose microbenchmarks a kernel's table publishes. See docs/storage.md.

Times that were taken in different ways, such as with a hot and a cold cache, do not lie on one curve, and a simulator
would interpolate between them. Imported rows have no method of ours, and are always kept.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Set
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt

from opledger.core.finding import Finding
from opledger.core.hardware import grid_of
from opledger.core.method import ADOPTED, CAPTURED, METHOD_COLUMNS, Method
from opledger.core.stack import Stack
from opledger.documents.strict_yaml import Document, Schema
from opledger.storage import grids
from opledger.storage.columns import flags
from opledger.storage.latest import latest, one_for_each_case
from opledger.storage.store import Store

FILE_NAME = "methods.yaml"
# In that file, this stands for whichever method recorded the kernel's newest good time.
_NEWEST = "newest"
# The columns that `described` needs.
DESCRIBED_COLUMNS = ("source", "kernel_type", "method", "cluster", *METHOD_COLUMNS)


class Choices(Schema):
    """A stack's methods.yaml. Each of its other keys is a kernel, with the method that the user has named for it."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, str] = Field(init=False)

    cluster: Annotated[str, Field(pattern=r"^[\w.+-]+$")] | None = None
    grid: Annotated[
        tuple[PositiveInt, ...], BeforeValidator(lambda sizes: sizes.split(",") if isinstance(sizes, str) else sizes)
    ] = ()

    @property
    def methods(self) -> dict[str, str]:
        return self.__pydantic_extra__


def publishable(store: Store, stack: Stack) -> pa.Table:
    """The rows of a stack that a publication would use now: one for each case and source, oldest first."""
    return chosen_from(latest(store, stack), stack, user_choices(store, stack))


def chosen_from(rows: pa.Table, stack: Stack, choices: Choices) -> pa.Table:
    """Reduces the rows from `latest` to those of the published cluster, grid and methods."""
    rows = of_one_cluster(rows, choices.cluster, [])
    grid = grid_of(stack.device, choices.grid or grids.largest(stack.device, rows))
    return of_one_method(grids.on_grid(stack.device, rows, grid, []), choices.methods, [])


def user_choices(store: Store, stack: Stack) -> Choices:
    path = store.rules(stack) / FILE_NAME
    return Document.read(path, as_text=True).validate(Choices) if path.exists() else Choices()


def of_one_cluster(rows: pa.Table, cluster: str | None, findings: list[Finding]) -> pa.Table:
    """The rows of the chosen cluster and those that name none. All rows, if none is chosen."""
    if cluster is None:
        return rows
    if cluster not in (known := sorted(filter(None, pc.unique(rows["cluster"]).to_pylist()))):
        message = f"{FILE_NAME} names the cluster {cluster}, which has no good time; choose from {', '.join(known)}"
        findings.append(Finding("cluster-mix", "warning", message))
    return rows.filter(pc.is_in(rows["cluster"], pa.array(["", cluster])))


def of_one_method(rows: pa.Table, choices: Mapping[str, str], findings: list[Finding]) -> pa.Table:
    """Reduces the rows from `latest` to one for each case and source. `findings` gains what a user should know."""
    measured = pc.equal(rows["source"], "microbench")
    kept = np.ones(len(rows), bool)
    by_kernel = _values_by_kernel(rows, "method")
    for kernel in sorted(choices.keys() - by_kernel.keys()):
        message = f"{FILE_NAME} names a method for {kernel}, which has no microbenchmark; check its spelling"
        findings.append(Finding("method", "warning", message, f"{kernel}.csv"))
    for kernel, methods in by_kernel.items():
        if len(methods) > 1 or choices.get(kernel) not in (None, _NEWEST, *methods):
            own = flags(pc.and_(measured, pc.equal(rows["kernel_type"], kernel)))
            contest = _Contest(kernel, rows.select(["case_id", "method", "sequence", *METHOD_COLUMNS]).filter(own))
            kept[own] = contest.decide(choices.get(kernel), findings)
    rows = rows if kept.all() else rows.filter(kept)
    findings += _mixtures(rows)
    return one_for_each_case(rows)


def _mixtures(rows: pa.Table) -> Iterator[Finding]:
    """Says where a table takes its times from several clusters or sources, which share its curves and cases."""
    for kernel, clusters in _values_by_kernel(rows, "cluster").items():
        if len(clusters) > 1:
            message = (
                f"takes the newest times of the clusters {' and '.join(clusters)}; if they differ, give each its own "
                f"`stack`, or write `cluster: {clusters[0]}` in the stack's {FILE_NAME}"
            )
            yield Finding("cluster-mix", "warning", message, f"{kernel}.csv")
    names, origins = ["kernel_type", "source", "method"], defaultdict(set)
    for row in rows.select(names).group_by(names).aggregate([]).to_pylist():
        origins[row["kernel_type"]].add("measured" if row["source"] == "microbench" else row["method"])
    for kernel, own in sorted(origins.items()):
        if len(own) > 1:
            message = f"has {' and '.join(sorted(own))} times; `opledger query --why` tells which a row is"
            # The other sources have an order among them. A vendor's log replaces an adopted row, and the reverse.
            ranked = own <= {"measured", ADOPTED, CAPTURED}
            yield Finding("source-mix", "info" if ranked else "warning", message, f"{kernel}.csv")


def described(rows: pa.Table) -> dict[str, Any]:
    """What a database says of its microbenchmarks: each method with its kernels, and each cluster with its kernels."""
    kernels: dict[str, dict[str, list[str]]] = {"method": defaultdict(list), "cluster": defaultdict(list)}
    for column, by_value in kernels.items():
        for kernel, values in _values_by_kernel(rows, column).items():
            for value in values:
                by_value[value].append(kernel)
    methods = {name: _method(rows, name).to_json() | {"kernels": own} for name, own in kernels["method"].items()}
    return {"methods": dict(sorted(methods.items())), "clusters": dict(sorted(kernels["cluster"].items()))}


def _values_by_kernel(rows: pa.Table, column: str) -> dict[str, list[str]]:
    """The distinct values, other than the empty one, that each kernel's microbenchmarks have in a column."""
    names = ["source", "kernel_type", column]
    values = defaultdict(list)
    for row in rows.select(names).group_by(names).aggregate([]).to_pylist():
        if row["source"] == "microbench" and row[column]:
            values[row["kernel_type"]].append(row[column])
    return {kernel: sorted(own) for kernel, own in sorted(values.items())}


def _method(rows: pa.Table, name: str) -> Method:
    return Method.of_row(rows.slice(pc.index(rows["method"], name).as_py(), 1).select(METHOD_COLUMNS).to_pylist()[0])


class _Contest:
    """The microbenchmarks of one kernel, oldest first, where there is more than one method to choose from."""

    def __init__(self, kernel: str, rows: pa.Table) -> None:
        self._kernel, self._rows = kernel, rows
        self._entries = list(zip(*(rows[name].to_pylist() for name in ("case_id", "method", "sequence")), strict=True))
        # For each method and each of its cases, the position of the newest row.
        self._cases: dict[str, dict[str, int]] = defaultdict(dict)
        for position, (case_id, method, _) in enumerate(self._entries):
            self._cases[method][case_id] = position
        self._measured_last = Counter({case_id: method for case_id, method, _ in self._entries}.values())
        self._format_1 = {case_id: method for case_id, method, sequence in self._entries if not sequence}

    def decide(self, choice: str | None, findings: list[Finding]) -> list[bool]:
        """Whether each row is kept.

        Format 1 let a table mix methods, and upgrading takes no answer away. So unless the user has chosen, a row of
        that format stays until the table's method has measured its case.
        """
        choice = self._entries[-1][1] if choice == _NEWEST else choice
        if choice is not None and choice not in self._cases:
            known = ", ".join([*sorted(self._cases), _NEWEST])
            findings.append(self._warning(f"{FILE_NAME} names {choice}, which has no good time; choose from {known}"))
            choice = None
        chosen = choice or max(filter(self._is_eligible, self._cases), key=self._claim)
        staying = set() if choice else self._format_1.keys() - self._cases[chosen]
        kept = [method == chosen or (not sequence and case in staying) for case, method, sequence in self._entries]
        findings += (self._warning(message) for message in self._losses(chosen, staying, bool(choice)))
        return kept

    def _is_eligible(self, method: str) -> bool:
        """A method that is new since format 1 must have all of that format's cases, or the table would mix methods."""
        return method in self._format_1.values() or self._format_1.keys() <= self._cases[method].keys()

    def _claim(self, method: str) -> tuple[int, int, int]:
        """The method with the highest claim is published.

        A case counts once for each method that has it, and once more for the one that measured it last. So a small run
        displaces nothing, and a run of over two thirds of a table's cases does. Ties go to the method with more cases,
        and then to the one that measured all of its own most recently.
        """
        cases = self._cases[method]
        return len(cases) + self._measured_last[method], len(cases), min(cases.values())

    def _losses(self, chosen: str, staying: Set[str], by_user: bool) -> Iterator[str]:
        """Says what the choice costs. A method whose cases were all measured again by the chosen one costs nothing."""
        published = self._cases[chosen]
        newest = max(published.values())
        for name in sorted(self._cases.keys() - {chosen}):
            other = f"{name} ({_method(self._rows, name).contrast(_method(self._rows, chosen))})"
            mixed = {case for case in staying if self._format_1[case] == name}
            if mixed:
                yield (
                    f"mixes methods, as ledger format 1 allowed: {len(mixed)} of its times are by {other}; "
                    f"measure them again, or write `{self._kernel}: {chosen}` in the stack's {FILE_NAME} to drop them"
                )
            left_out = {case: position for case, position in self._cases[name].items() if case not in mixed}
            newer = {case for case, position in left_out.items() if position > published.get(case, newest)}
            # A user who chose the method knows that it lacks older cases.
            lacking = set() if by_user else left_out.keys() - published.keys() - newer
            counts = [f"{len(cases)} {age}" for age, cases in (("newer", newer), ("older", lacking)) if cases]
            if counts:
                yield (
                    f"is published from {chosen}, and leaves out {' and '.join(counts)} times by {other}; measure all "
                    f"of its cases by one method, or write `{self._kernel}: {name}` in the stack's {FILE_NAME}"
                )

    def _warning(self, message: str) -> Finding:
        return Finding("method", "warning", message, f"{self._kernel}.csv")
