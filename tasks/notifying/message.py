"""The text of a notification. Its title holds no name, and each name in its body stays within one short line."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from opledger.tasks.comparing.changes import Changes, KernelChange, StepChange
from opledger.tasks.notifying.problems import KINDS, Problem

# Some services take only 2,000 bytes, and the report has the rest.
_LINES, _WIDTH = 5, 220


def slowdowns(changes: Changes) -> list[KernelChange]:
    return [each for each in changes.kernels if each.ratio > 1]


def title_of(problems: Sequence[Problem], changes: Mapping[str, Changes]) -> str:
    slower = sum(len(slowdowns(each)) for each in changes.values())
    counts = Counter(problem.kind for problem in problems)
    parts = [f"{slower:,} slowdown{'s' * (slower > 1)}"] * bool(slower)
    parts += (kind.lower() for kind in KINDS if counts[kind])
    return f"opledger: {'; '.join(parts) or 'an earlier message'}"


def body_of(store: str, report: str, problems: Sequence[Problem], known: int, changes: Mapping[str, Changes]) -> str:
    """`changes` are by the name of a cluster's stack. The report comes first, where no service cuts it off."""
    sections = [f"Store: {store}\nReport: {report}"]
    sections += (_section(kind, own) for kind in KINDS if (own := [p.text for p in problems if p.kind == kind]))
    for name, own_changes in changes.items():
        sections += _of_stack(name, own_changes)
    if known:
        sections.append(f"Still open, and announced before: {known:,}")
    return "\n\n".join(sections)


def _of_stack(name: str, changes: Changes) -> Iterator[str]:
    if slower := slowdowns(changes):
        yield _section(f"Slower on {name}", list(map(_slowdown, slower)))
        # Each workload gets a line, for the step that lost most.
        worst = {each.workload: each for each in sorted(changes.steps, key=lambda each: each.ratio)}
        steps = sorted(worst.values(), key=lambda each: -each.ratio)
        if lines := list(map(_step, steps)):
            yield _section("Effect on each workload's step", lines, len(lines))
    if slower or changes.software:
        yield _section(f"Software on {name}", changes.software or ["no change was recorded"])


def _step(change: StepChange) -> str:
    part = f", in the {change.measured:.1%} of it that is measured" * (round(change.measured, 3) < 1)
    return f"{change.workload}, {change.step}: {_moved(change.before_us, change.after_us)}{part}"


def _slowdown(change: KernelChange) -> str:
    """The first time of a new stack or method has no history by which a run could confirm it."""
    basis = change.basis if change.basis in ("confirmed", "accepted") else f"with a {change.basis}, not confirmed"
    case = _cut(f"{change.kernel} {change.case}", _WIDTH // 2)
    return f"{case}: {_moved(change.before_us, change.after_us)}, {basis}"


def _section(heading: str, lines: Sequence[str], most: int = _LINES) -> str:
    more = [f"and {len(lines) - most:,} more"] * (len(lines) > most)
    return "\n".join([f"{_line(heading)}:", *(f"- {_line(line)}" for line in (*lines[:most], *more))])


def _line(text: str) -> str:
    return _cut(" ".join("".join(each if each.isprintable() else " " for each in text).split()), _WIDTH)


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _moved(before_us: float, after_us: float) -> str:
    unit, scale = ("ms", 1000) if before_us >= 1000 else ("µs", 1)
    return f"{before_us / scale:,.1f} to {after_us / scale:,.1f} {unit} ({after_us / before_us - 1:+,.1%})"
