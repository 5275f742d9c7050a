"""An operator whose time a test dictates."""

import os
import time
from pathlib import Path

from opledger.collectors.operators import Operator, exact


class Slowed(Operator):
    """Each call sleeps for the seconds in the file $SLEEP."""

    kernel_type = "Slowed"

    def outputs(self, case):
        return case.inputs

    def portable(self, case, tensors):
        seconds = float(Path(os.environ["SLEEP"]).read_text())

        def call():
            time.sleep(seconds)
            return -tensors[0]

        return call

    def reference(self, case, tensors, pick):
        return [0 - exact(tensors[0])]
