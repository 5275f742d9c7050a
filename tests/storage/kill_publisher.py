"""kill_publisher.py STORE OUT: publishes and prunes OUT/N, a copy of STORE, with a SIGKILL before its Nth change."""

import itertools
import os
import shutil
import signal
import sys

from opledger.simulators.tensorcast.database.writer import current_mapping
from opledger.storage import ledger
from opledger.storage.location import store_at
from opledger.tasks.config_schema import Keep
from opledger.tasks.publishing.publish import publish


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
current_mapping(store_at(source), *ledger.stacks(store_at(source)))
for step in itertools.count():
    copy = store_at(shutil.copytree(source, f"{out}/{step}", symlinks=True))
    if not os.fork():
        die_before(step)
        publish(copy, Keep(snapshots=2))
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(status)
