"""Finding the curves among cases: those that differ in one size alone."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from opledger.core.case import Case

_AXES = 3


def curves(cases: Iterable[Case]) -> list[list[str]]:
    """The case ids of each curve of three or more, by growing size. A case may lie on several."""
    members: dict[Hashable, dict[int, str]] = defaultdict(dict)
    for case in cases:
        for key, size in _curves_through(case):
            members[key][size] = case.id
    found = (tuple(ids[size] for size in sorted(ids)) for ids in members.values() if len(ids) >= 3)
    return [list(curve) for curve in dict.fromkeys(found)]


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
