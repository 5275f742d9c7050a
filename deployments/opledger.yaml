# opledger's configuration. As it stands, it measures the quick suite on this machine.
# Paths are relative to this file. A line that starts with "#" and a key shows that key's default, or an example.

# What every cluster measures, unless it has `suites`, `traces` or `workloads` of its own.
suites: [quick]                 # built-in suites, or your own files, such as suites/dense.yaml
# traces: [traces/qwen3.json]   # simulator traces: measure what the simulator asks for
# workloads:                    # models, each from its config.json; they need `tensorcast`
#   chat: {model: models/qwen3, tp: [1, 2], batch: 1-32, context: 512-4096}
# tensorcast: {path: /opt/msmodeling, python: /opt/msmodeling/.venv/bin/python}

clusters:
  local:                        # without `hosts`, the machine that opledger or the cluster's worker runs on
    device: auto                # npu, cuda or cpu
  # a3:
  #   hosts: [a3-node1, a3-node2]         # reached over SSH; they need only their own torch
  #   work_pool: opledger-a3              # the Prefect work pool whose worker can reach them
  #   stacks:                             # environments on the same hardware take turns
  #     - stack: ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.15.0_torch2.9.0_cann8.5
  #       python: /opt/vllm-0.15/bin/python
  #     - stack: ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.18.0_torch2.9.0_cann8.5
  #       prefix: [docker, exec, -i, vllm-0.18]
  # queued:
  #   job: {sbatch: slurm.sbatch}         # a night submits this; or {kubectl: indexed-job.yaml}

# For `opledger serve` and `opledger deploy`.
nightly:
  cron: "0 1 * * *"             # minute, hour, day, month, weekday; null for manual runs only
  timezone: UTC                 # such as Asia/Shanghai
  store: opledger-store         # a directory, or s3://bucket/prefix if the workers share no disk
  # max_lateness: 2h            # a night that would begin later than this is skipped

# Who is told of a run or a night that needs attention, as Apprise URLs. They hold secrets, so keep this file private.
# notify: ["slack://TOKEN_A/TOKEN_B/TOKEN_C"]

# How patient a night is. A cluster may have a `collect` of its own.
# collect:
#   timeout: 6h                 # for all of a cluster's stacks
#   worker_wait: 30m            # for a worker to start the run
#   silence: 10m                # without a sign of life, before a run counts as crashed
#   retries: 2                  # after a crash, or an unreachable host or store
#   retry_delay: 5m

# keep:
#   snapshots: 30               # published databases and reports; measurements are never removed
#   captures: 14d               # raw profiler captures
