"""Finding the curves among cases: those that differ in one size alone."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from opledger.core.case import Case

_AXES = 3


class Curves:
    """`cases` is called when the curves are first needed. A case may lie on several."""

    def __init__(self, cases: Callable[[], Iterable[Case]]) -> None:
        self._cases = cases

    @cached_property
    def _through(self) -> dict[str, list[tuple[Sequence[str], int]]]:
        members: dict[Hashable, dict[int, str]] = defaultdict(dict)
        for case in self._cases():
            for key, size in _curves_through(case):
                members[key][size] = case.id
        through: dict[str, list[tuple[Sequence[str], int]]] = defaultdict(list)
        for curve in dict.fromkeys(
            tuple(map(ids.__getitem__, sorted(ids))) for ids in members.values() if len(ids) > 2
        ):
            for index, case_id in enumerate(curve):
                through[case_id].append((curve, index))
        return dict(through)

    def beside(self, case_id: str, times_us: Mapping[str, float]) -> Iterator[tuple[float, float]]:
        """For each curve through a case, the nearest known times on both sides."""
        for curve, index in self._through.get(case_id, ()):
            sides = range(index - 1, -1, -1), range(index + 1, len(curve))
            before, after = (next((times_us[curve[at]] for at in side if curve[at] in times_us), 0) for side in sides)
            if before and after:
                yield before, after


def _curves_through(case: Case) -> Iterator[tuple[Hashable, int]]:
    attrs = case.attrs_json
    if "message_bytes" in case.attrs:
        attrs = attrs.replace(f'"message_bytes":{case.attrs["message_bytes"]}', "")
    kind = case.kernel_type, attrs, tuple((spec.dtype, spec.format) for spec in case.inputs)
    shapes = [spec.shape for spec in case.inputs]
    for axis, size in enumerate(shapes[0][:_AXES] if shapes else ()):
        # The size belongs to the first input alone, as a matmul's rows do, or to all that have it on that axis.
        shared = [
            (*shape[:axis], 0, *shape[axis + 1 :]) if shape[axis : axis + 1] == (size,) else shape for shape in shapes
        ]
        yield (kind, shared[0], *shapes[1:]), size
        yield (kind, *shared), size
