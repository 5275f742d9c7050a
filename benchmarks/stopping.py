"""Sets the stopping rule beside torch.utils.benchmark's blocked_autorange, on the same 50 cases on one CPU core.

python benchmarks/stopping.py

The cases are the built-in operators of a dense LLM. Each round times every case once with each tool, at its default
settings, and the tools take turns at going first. Time includes warming up. A case's run-to-run spread is the standard
deviation of its rounds' medians over their mean.
"""

import argparse
import statistics
from collections import defaultdict
from time import perf_counter

import torch
from torch.utils.benchmark import Timer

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    device, catalogue, calls = Cpu(0), load_catalogue(), []
    for kernel, inputs in INPUTS.items():
        for tokens in TOKENS:
            case = catalogue[kernel].complete(Case.of(kernel, parse_specs(inputs, {"T": tokens})))
            calls.append(checked_call(catalogue[kernel], case, device.place, npu=False))
    tools = {
        "opledger": lambda call: statistics.median(Sampler(device, Group(), call, None).timed(StoppingRule())[0]),
        "blocked_autorange": lambda call: 1e6 * Timer("call()", globals={"call": call}).blocked_autorange().median,
    }
    seconds, medians = defaultdict(float), defaultdict(lambda: defaultdict(list))
    for turn in range(rounds):
        for index, call in enumerate(calls):
            for name in sorted(tools, reverse=(turn + index) % 2 == 1):
                started = perf_counter()
                medians[name][index].append(tools[name](call))
                seconds[name] += (perf_counter() - started) / rounds
    for name in tools:
        spreads = [statistics.stdev(each) / statistics.mean(each) for each in medians[name].values()]
        print(
            f"{name}: {seconds[name]:.2f} s for {len(calls)} cases; run-to-run spread {statistics.median(spreads):.2%} "
            f"for the median case, {statistics.mean(spreads):.2%} on average"
        )
    ours, theirs = ([statistics.median(each) for each in medians[name].values()] for name in tools)
    agreement = statistics.median(own / other for own, other in zip(ours, theirs, strict=True))
    print(f"time: {seconds['opledger'] / seconds['blocked_autorange']:.2f} of blocked_autorange's")
    print(f"the median case's latency: {agreement:.3f} of blocked_autorange's")


if __name__ == "__main__":
    with torch.no_grad():
        main()
