"""The steps as Prefect tasks. They are called directly: a submitted task's clean-up does not run on cancellation."""

from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.utilities.annotations import quote

from opledger.tasks.cluster.workers import ClusterWorkers, HeadStart
from opledger.tasks.publishing import publish
from opledger.tasks.running import begin, measure
from opledger.tasks.running.audit import audit_stack
from opledger.tasks.running.loop import Steps
from opledger.tasks.running.run import Run
from opledger.tasks.validating import time_for_night

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def step(name: str, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    # Results live in the store. Prefect loses task records under load, and a cached timing would be a stale one.
    task: Any = Task(function, name=name, cache_policy=NO_CACHE, persist_result=False)

    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        # Unquoted, Prefect would search every case of a shard for futures.
        result: _Result = task(*map(quote, args), **{key: quote(value) for key, value in kwargs.items()})
        return result

    return call


def shard_steps(workers: ClusterWorkers) -> Steps:
    return Steps(partial(_measure, workers), _check_capture, _check, _record)


survey_cluster = step("survey", HeadStart.workers)
plan = step("plan", begin.begin)
_measure = step("measure", measure.measure)
_check_capture = step("check-capture", measure.check_capture)
_check = step("check", Run.check)
_record = step("record", Run.record)
publish_store = step("publish", publish.publish)
audit = step("audit", audit_stack)
time_engine = step("time-engine", time_for_night)
