"""Finding, without the simulator, the planned cases that another row would answer for."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.finding import Finding
from opledger.simulators.tensorcast.matching.keys import SHARED_WORK, Lookup, attention_rivals, keys_of, lookup_of
from opledger.simulators.tensorcast.respelling import attention
from opledger.simulators.tensorcast.respelling.operators import confused
from opledger.simulators.tensorcast.respelling.plan import Respelling, respelling_of


def shadow_findings(
    asked: Sequence[Case],
    others: Iterable[Case],
    foreign: Collection[str],
    mapping: Mapping[str, Any],
    catalogue: Catalogue,
) -> Iterator[Finding]:
    """An error for each kernel in which one of the `asked` cases could not get its own time, even when re-spelled.

    `others` are the cases that are measured too, or that have been. All must be completed cases.
    The `foreign` kernels also have rows that opledger did not measure.
    """
    wanted, by_kernel = set(asked), defaultdict(list)
    for case in dict.fromkeys([*asked, *others]):
        if case.kernel_type in catalogue:
            by_kernel[case.kernel_type].append(case)
    respelling = respelling_of(mapping, by_kernel, foreign)
    pairs: list[tuple[Case, Case]] = []
    for kernel in sorted({case.kernel_type for case in asked} & by_kernel.keys()):
        pairs += _tied(by_kernel[kernel], lookup_of(kernel, respelling.mapping), catalogue)
    for spelling in (each for each in respelling.spellings if not each.pooled):
        unclear = confused(spelling.spelled(by_kernel))
        examples = {(each.seen, each.work): each for each in unclear}.values()
        pairs += ((a.case, b.case) for a in unclear for b in examples if a.seen == b.seen and a.work != b.work)
    pairs += _without_copies(by_kernel[attention.KERNEL], respelling)
    found: dict[str, dict[Case, Case]] = defaultdict(dict)
    for pair in pairs:
        for case, other in (pair, pair[::-1]):
            if case in wanted:
                found[case.kernel_type].setdefault(case, other)
    for kernel, rivals in found.items():
        case, other = next(iter(rivals.items()))
        message = (
            f"the simulator cannot tell {len(rivals)} of its cases from others, such as {case} from {other}, "
            "so one time would answer for both; measure them into separate stores"
        )
        yield Finding("shadowed", "error", message, kernel)


def _without_copies(cases: Sequence[Case], respelling: Respelling) -> Iterator[tuple[Case, Case]]:
    """Each attention case of a re-spelled family that gets no copy, with a case whose copies are in its way."""
    points = {case: attention.point_of(case) for case in cases if attention.family_of(case) in respelling.families}
    mixed_up = attention.indistinct(filter(None, points.values()))
    examples = {(point.family, point.kind): (case, point) for case, point in points.items() if point}.values()
    for case, point in points.items():
        own = (other for other in examples if other[1].family == attention.family_of(case))
        if point is None and respelling.answers_ranges:
            yield case, next(own)[0]
        elif point and point in mixed_up:
            yield case, next(other for other, theirs in own if theirs in mixed_up and theirs.kind != point.kind)


def _tied(cases: Sequence[Case], lookup: Lookup, catalogue: Catalogue) -> Iterator[tuple[Case, Case]]:
    cells = pa.Table.from_pylist([case.to_json() for case in cases])
    if lookup.mode == "attention":
        for first, second in attention_rivals(keys_of(cells, lookup)):
            pair = cases[first], cases[second]
            if lookup.kernels != (attention.KERNEL,) or not all(map(attention.point_of, pair)):
                yield pair
    operator, groups = catalogue[cases[0].kernel_type], defaultdict(list)
    for case, key in zip(cases, keys_of(cells, replace(lookup, by_batch=True)).whole, strict=True):
        groups[key.tobytes()].append(case)
    for group in groups.values():
        largest = max(group, key=operator.bytes_moved)
        limit = operator.bytes_moved(largest) / SHARED_WORK
        yield from ((case, largest) for case in group if operator.bytes_moved(case) < limit)
