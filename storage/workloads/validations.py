"""A stack's errors against its real engine. Each validation is a run, and the newest of each model goes with the rules.

The rules are what a publication reads, so the next snapshot states them.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.measurement import new_run_id, timestamp
from opledger.core.stack import Stack
from opledger.storage.files import write_json
from opledger.storage.runs import RunDirectory
from opledger.storage.store import Store

FILE_NAME = "validation.json"


def newest(store: Store, stack: Stack) -> dict[str, dict[str, Any]]:
    """Each model's newest result, by the model's name."""
    path = store.rules(stack) / FILE_NAME
    try:
        results: dict[str, dict[str, Any]] = json.loads(path.read_bytes()) if path.exists() else {}
        if not all(isinstance(result["worst_error"] + result["tolerance"], float) for result in results.values()):
            raise ValueError("a model has no error")
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}); delete it, and validate again") from None
    return results


def record(store: Store, stack: Stack, results: Mapping[str, Mapping[str, Any]], findings: Sequence[Finding]) -> str:
    """Stores each model's result, and returns the id of the run that holds them."""
    directory, now = RunDirectory(store.runs / new_run_id()), timestamp()
    dated = {name: {"run_id": directory.id, "validated_at": now, **result} for name, result in results.items()}
    directory.add_findings(findings)
    manifest = {"kind": "validation", "state": "finished", "stack": str(stack), "started_at": now, "ended_at": now}
    directory.write("manifest", manifest | {"models": dated})
    write_json(store.rules(stack) / FILE_NAME, newest(store, stack) | dated)
    store.share()
    return directory.id
