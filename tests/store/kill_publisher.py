"""kill_publisher.py STORE OUT: publishes and prunes OUT/N, a copy of STORE, with a SIGKILL before its Nth change."""

import itertools
import os
import shutil
import signal
import sys

from opledger.storage import ledger
from opledger.storage.store import Store
from opledger.tasks.config import Keep
from opledger.tasks.publish import current_mapping, publish


def die_before(step):
    steps = itertools.count()

    def hook(event, arguments):
        writes = event == "open" and "w" in str(arguments[1])
        changes = writes or event in ("os.rename", "os.symlink", "os.chmod", "os.remove", "os.rmdir")
        if changes and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


source, out = sys.argv[1:]
# Loads the rules and the catalogue once for all the children.
current_mapping(Store.at(source), *ledger.stacks(Store.at(source)))
for step in itertools.count():
    copy = Store.at(shutil.copytree(source, f"{out}/{step}", symlinks=True))
    if not os.fork():
        die_before(step)
        publish(copy, Keep(snapshots=2))
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(status)
