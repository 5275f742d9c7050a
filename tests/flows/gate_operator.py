"""An operator that holds a run at a known point."""

import os
import time
from pathlib import Path

from opledger.collectors.operators import Operator, exact


class Gate(Operator):
    """At the third case of its process, writes the process id into $CUES and waits until $CUES/go exists."""

    kernel_type = "Gate"
    seen = set()

    def outputs(self, case):
        return case.inputs

    def portable(self, case, tensors):
        cues = Path(os.environ["CUES"])
        self.seen.add(case.id)
        while len(self.seen) == 3 and not (cues / "go").exists():
            (cues / f"{os.getpid()}.pid").touch()
            time.sleep(0.1)
        return lambda: -tensors[0]

    def reference(self, case, tensors, pick):
        return [0 - exact(tensors[0])]
