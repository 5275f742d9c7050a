"""A store whose models were measured for some simulators, on a cluster whose times grow with each case's work."""

import yaml
from made_up import made_up_us
from models import model
from pretend import Cluster

from opledger.tasks.planning.models import ModelChoice


class Measured(Cluster):
    def __init__(self, directory, grid=(2,), **measure):
        super().__init__(directory, grid=grid, check=False)
        config = yaml.safe_load((directory / "config.yaml").read_text())
        config["measure"] |= measure
        (directory / "config.yaml").write_text(yaml.safe_dump(config))

    def model(self, simulators, kind="dense", time_of=made_up_us, changes=None, incremental=False, **options):
        directory = model(self.directory, kind, **changes or {})
        choice = ModelChoice([str(directory)], {key: str(value) for key, value in options.items()}, [simulators])
        return self.run(lambda case, *_: time_of(case), incremental, published=True, models=choice)
