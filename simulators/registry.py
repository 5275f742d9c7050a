"""The simulators, by name. Only this module names them, so that the stages need not."""

from opledger.core.errors import InputError
from opledger.documents.strict_yaml import suggest
from opledger.simulators.aiconfigurator.reader import AiConfigurator
from opledger.simulators.common.interface import DatabaseSimulator, Simulator
from opledger.simulators.exporting.simulator import ExportedSimulator
from opledger.simulators.frontier.reader import Frontier
from opledger.simulators.tensorcast.simulator import TensorCast

# The default, whose files are the store's database. Those of the others are exports.
DATABASE: DatabaseSimulator = TensorCast()
_EXPORTED = (ExportedSimulator(AiConfigurator()), ExportedSimulator(Frontier()))
SIMULATORS: dict[str, Simulator] = {each.name: each for each in (DATABASE, *_EXPORTED)}


def simulator_named(name: str) -> Simulator:
    if (simulator := SIMULATORS.get(name.strip().lower())) is None:
        raise InputError(f"there is no simulator {name.strip()!r}; {suggest(name.strip().lower(), SIMULATORS)}")
    return simulator
