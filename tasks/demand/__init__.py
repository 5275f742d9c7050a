"""What the simulator will look up: from its traces to the cases that answer them. See docs/traces.md."""

from opledger.tasks.demand.calls import Call, Trace, Unanswerable
from opledger.tasks.demand.needs import Demand, Need, Unsupported, cases_of, demand_of
from opledger.tasks.demand.reader import read_trace
from opledger.tasks.demand.resize import resized

__all__ = [
    "Call",
    "Demand",
    "Need",
    "Trace",
    "Unanswerable",
    "Unsupported",
    "cases_of",
    "demand_of",
    "read_trace",
    "resized",
]
