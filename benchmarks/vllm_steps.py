"""Times vLLM's steps as a user would, in vLLM's interpreter. It imports nothing of opledger.

    python vllm_steps.py MODEL TP RESULT.json decode:BATCH:CONTEXT prefill:BATCH:CONTEXT ...

The result has the samples of each point, in microseconds. The points take turns, so that each is timed at several
moments. Unlike `opledger validate`, it computes the prefill that sets up a decode, and above TP 1 it leaves vLLM its
default of one process for each rank beside the scheduler.
"""

import itertools
import json
import os
import random
import sys
import time
from pathlib import Path

ROUNDS, DECODE_STEPS, WARM_STEPS, PREFILLS = 3, 24, 4, 3


def main() -> None:
    model, tp, result, *named = sys.argv[1:]
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_CPU_KVCACHE_SPACE="1")
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        load_format="dummy",
        skip_tokenizer_init=True,
        enforce_eager=True,
        enable_prefix_caching=False,
        tensor_parallel_size=int(tp),
        distributed_executor_backend="uni" if tp == "1" else "mp",
        max_model_len=4096,
        max_num_batched_tokens=8192,
    ).llm_engine
    words, names = range(engine.model_config.get_vocab_size()), map(str, itertools.count())

    def steps(batch: int, prompt: int, count: int) -> list[float]:
        sampling = SamplingParams(max_tokens=count + 1, ignore_eos=True, temperature=0, detokenize=False)
        for _ in range(batch):
            engine.add_request(next(names), {"prompt_token_ids": random.choices(words, k=prompt)}, sampling)
        times = []
        while engine.has_unfinished_requests():
            start = time.perf_counter()
            engine.step()
            times.append((time.perf_counter() - start) * 1e6)
        return times[:count]

    samples: dict[str, list[float]] = {point: [] for point in named}
    for point in named * ROUNDS:
        phase, batch, context = point.split(":")
        if phase == "decode":
            prompt = int(context) - WARM_STEPS - DECODE_STEPS // 2
            samples[point] += steps(int(batch), prompt, 1 + WARM_STEPS + DECODE_STEPS)[-DECODE_STEPS:]
        else:
            samples[point] += [steps(int(batch), int(context), 1)[0] for _ in range(1 + PREFILLS)][1:]
    Path(result).write_text(json.dumps(list(samples.values())))


if __name__ == "__main__":
    main()
