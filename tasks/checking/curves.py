"""Finding a case's neighbours on its curves. A curve is three or more cases that differ in only one size."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from opledger.core.case import Case

# Curves are sought along this many leading axes of a case's first input.
_AXES = 3


class Curves:
    """An index of the curves through each case. A case may lie on several, such as a matmul's along M and along K.

    The index is built on first use, and `cases` is not called before then.
    """

    def __init__(self, cases: Callable[[], Iterable[Case]]) -> None:
        self._cases = cases

    @cached_property
    def _through(self) -> dict[str, list[tuple[Sequence[str], int]]]:
        """Maps a case id to its curves, each as its case ids in order of size and this case's position among them."""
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
        """Yields the times of a case's nearest smaller and larger neighbours, for each curve that has both.

        Only the cases in `times_us`, which is keyed by case id, count as neighbours.
        """
        for curve, index in self._through.get(case_id, ()):
            sides = range(index - 1, -1, -1), range(index + 1, len(curve))
            before, after = (next((times_us[curve[at]] for at in side if curve[at] in times_us), 0) for side in sides)
            if before and after:
                yield before, after


def _curves_through(case: Case) -> Iterator[tuple[Hashable, int]]:
    """Yields a key for each curve that a case could lie on, and the case's size along that curve.

    The key describes the case with that size blanked out, so all cases of a curve have the same key.
    """
    attrs = case.attrs_json
    # A collective's message size grows with its input's shape, so it must not be part of the key.
    if "message_bytes" in case.attrs:
        attrs = attrs.replace(f'"message_bytes":{case.attrs["message_bytes"]}', "")
    kind = case.kernel_type, attrs, tuple((spec.dtype, spec.format) for spec in case.inputs)
    shapes = [spec.shape for spec in case.inputs]
    for axis, size in enumerate(shapes[0][:_AXES] if shapes else ()):
        # A size may vary in the first input alone, as a matmul's M does, or in every input that has the same size on
        # that axis, as in an elementwise add. Each reading gets a key.
        shared = [
            (*shape[:axis], 0, *shape[axis + 1 :]) if shape[axis : axis + 1] == (size,) else shape for shape in shapes
        ]
        yield (kind, shared[0], *shapes[1:]), size
        yield (kind, *shared), size
