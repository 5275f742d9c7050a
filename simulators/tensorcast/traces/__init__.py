"""What the simulator will look up: from its traces to the cases that answer them. See docs/traces.md."""

from opledger.simulators.tensorcast.traces.calls import Call, Trace, Unanswerable
from opledger.simulators.tensorcast.traces.needs import cases_of, demand_of
from opledger.simulators.tensorcast.traces.reader import read_trace
from opledger.simulators.tensorcast.traces.resize import resized

__all__ = [
    "Call",
    "Trace",
    "Unanswerable",
    "cases_of",
    "demand_of",
    "read_trace",
    "resized",
]
