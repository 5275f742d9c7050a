# An example: two Ascend clusters that share no disk. prefect.yaml is generated from it.

nightly:
  cron: "0 1 * * *"
  timezone: Asia/Shanghai
  store: s3://opledger/store

suites: [quick, collectives]

clusters:
  a3:
    hosts: [a3-node1, a3-node2]
    stacks:
      - stack: ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.15.0_torch2.9.0_cann8.5
        prefix: [docker, exec, -i, vllm-0.15]
      - stack: ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.18.0_torch2.9.0_cann8.5
        prefix: [docker, exec, -i, vllm-0.18]
  a2:
    # Its worker runs on the one host, and the stack is detected there.
    device: npu
    python: /opt/vllm-ascend/bin/python
    collect: {timeout: 3h}
