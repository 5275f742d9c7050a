"""The layouts in which a workload is measured."""

import itertools
from dataclasses import dataclass

from opledger.core.errors import InputError
from opledger.core.workload import Layout, ModelWorkload
from opledger.simulators.common.demand import Unsupported

_MOST_LAYOUTS = 64


@dataclass(frozen=True)
class Layouts:
    """`searched` are the layouts that the optimiser compares, and `too_wide` those that the cluster cannot hold.

    `simulated` are those whose steps are recorded. Data parallelism does not change a dense model's, so it has none.
    """

    searched: list[Layout]
    simulated: list[Layout]
    too_wide: list[Layout]

    def refusals(self, name: str, devices: int) -> list[Unsupported]:
        """What a plan says of the layouts that are too wide for a cluster of so many devices."""
        return [
            Unsupported(f"{name} at {layout}", f"needs {layout.devices} devices, and the cluster has {devices}")
            for layout in self.too_wide
        ]


def layouts_of(workload: ModelWorkload, experts: int, devices: int, fits_one: bool) -> Layouts:
    """The layouts on a cluster of so many devices, for a model with so many routed experts in a layer.

    As in TensorCast's optimiser, the widest layout's devices are by default filled with data parallelism, and experts
    are spread over all of them. A model with experts that `fits_one` device also gets each TP by itself, which is the
    default of the simulators' other commands.
    """
    tps, eps = workload.tp.degrees, workload.ep.degrees if workload.ep else []
    if not experts and eps not in ([], [1]):
        raise InputError(f"{workload.name} has no experts, so it has no expert parallelism; leave out --ep")
    widest = max((size for size in (*tps, *eps) if size <= devices), default=1)
    named = []
    for tp, mtp in itertools.product(tps, workload.mtp.every):
        for dp in workload.dp.degrees if workload.dp else [1 if widest % tp else widest // tp]:
            for ep in eps or [tp * dp if experts else 1]:
                if tp * dp % ep == 0:
                    named.append(Layout(tp, dp, ep, mtp))
                elif not workload.dp and ep % tp == 0:
                    named.append(Layout(tp, ep // tp, ep, mtp))
    if not named:
        raise InputError(f"no layout is left: EP {workload.ep} must divide the devices, which are TP times DP")
    if len(named) > _MOST_LAYOUTS:
        raise InputError(f"{workload.name} has {len(named)} layouts, and the limit is {_MOST_LAYOUTS}; name fewer")
    searched = [layout for layout in named if layout.devices <= devices]
    alone = [Layout(layout.tp, mtp=layout.mtp) for layout in searched]
    if not experts:
        simulated = alone
    elif workload.dp or workload.ep or not fits_one:
        simulated = searched
    else:
        simulated = searched + alone
    return Layouts(searched, sorted(set(simulated)), [layout for layout in named if layout.devices > devices])
