"""Sets the stopping rule beside torch.utils.benchmark's blocked_autorange at equal spread, on one CPU core.

python benchmarks/stopping.py

The 50 cases are the built-in operators of a dense LLM, with a hot cache. Each tool runs at several settings: opledger
with one, three and five rounds, of which the middle time counts as under `measure.repeats`, and blocked_autorange
with its default `min_run_time` of 0.2 s and with less. In each turn every setting times all cases, in a shuffled order
of the settings. Time includes warming up. A case's run-to-run spread is the standard deviation of its turns' times over
their mean, and a setting's is that of its median case.

The tools are compared in both directions: each one's default against the other's quickest setting that is as steady.
"""

import argparse
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from time import perf_counter

import torch
from torch.utils.benchmark import Timer

from opledger.collectors.devices.base import Step
from opledger.collectors.devices.cpu import Cpu
from opledger.collectors.operators.catalogue import load_catalogue
from opledger.collectors.worker.group import Group
from opledger.collectors.worker.sampling import Sampler
from opledger.collectors.worker.trial import checked_call
from opledger.core.case import Case
from opledger.core.stopping import StoppingRule
from opledger.core.tensors import parse_specs

TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
INPUTS = {
    "MatMulV2": "bf16[T,512]; bf16[512,512]",
    "RmsNorm": "bf16[T,1024]; bf16[1024]",
    "SwiGlu": "bf16[T,3072]",
    "Add": "bf16[T,1024]; bf16[T,1024]",
    "GatherV2": "bf16[8000,1024]; int64[T]",
}


def by_opledger(device: Cpu, rounds: int, calls: Sequence[Step]) -> list[float]:
    def once(call: Step) -> float:
        return statistics.median(Sampler(device, Group(), call, None).timed(StoppingRule())[0])

    return list(map(statistics.median, zip(*(list(map(once, calls)) for _ in range(rounds)), strict=True)))


def by_torch(seconds: float, calls: Sequence[Step]) -> list[float]:
    timers = (Timer("call()", globals={"call": call}) for call in calls)
    return [1e6 * timer.blocked_autorange(min_run_time=seconds).median for timer in timers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9, help="turns")
    turns = parser.parse_args().rounds
    device, catalogue, calls = Cpu(0), load_catalogue(), []
    for kernel, inputs in INPUTS.items():
        for tokens in TOKENS:
            case = catalogue[kernel].complete(Case.of(kernel, parse_specs(inputs, {"T": tokens})))
            calls.append(checked_call(catalogue[kernel], case, device.place, npu=False))
    # Each tool's default comes first.
    ours = {f"opledger, repeats {rounds}": partial(by_opledger, device, rounds) for rounds in (1, 3, 5)}
    theirs = {f"blocked_autorange, {seconds} s": partial(by_torch, seconds) for seconds in (0.2, 0.05, 0.01)}
    tools, seconds, times = ours | theirs, defaultdict(float), defaultdict(list)
    for turn in range(turns):
        for name in random.Random(turn).sample(list(tools), len(tools)):
            started = perf_counter()
            times[name].append(tools[name](calls))
            seconds[name] += (perf_counter() - started) / turns
    cases = {name: list(zip(*times[name], strict=True)) for name in tools}
    spread = {name: statistics.median(statistics.stdev(t) / statistics.mean(t) for t in cases[name]) for name in tools}
    for name in tools:
        print(f"{name}: {seconds[name]:.2f} s for {len(calls)} cases, spread {spread[name]:.1%}")
    own, other = next(iter(ours)), next(iter(theirs))
    for default, rivals in ((other, ours), (own, theirs)):
        if rival := min((name for name in rivals if spread[name] <= spread[default]), key=seconds.get, default=None):
            first, second = (rival, default) if rivals is ours else (default, rival)
            print(f"as steady as {default}: {rival}; opledger takes {seconds[first] / seconds[second]:.2f} of the time")
        else:
            print(f"as steady as {default}: none of the other tool's settings")
    pairs = zip(cases[own], cases[other], strict=True)
    agreement = statistics.median(statistics.median(first) / statistics.median(second) for first, second in pairs)
    print(f"the median case's latency: {agreement:.3f} of blocked_autorange's")


if __name__ == "__main__":
    with torch.no_grad():
        main()
