# Written by `opledger deploy --print`. Change the configuration and print it again, rather than editing this.
# Once the work pools exist: prefect deploy --all --prefect-file THIS_FILE
name: opledger
pull: []
deployments:
- name: nightly
  entrypoint: opledger.flows.nightly.nightly
  description: Collects the clusters, publishes what passed, and writes the report.
  tags:
  - opledger
  work_pool:
    name: opledger
    job_variables: &id001
      env:
        OPLEDGER_DEPLOYED_CONFIG: /etc/opledger/opledger.yaml
        OPLEDGER_DEPLOYED_STORE: s3://opledger/store
        DO_NOT_TRACK: '1'
        PREFECT_SERVER_ANALYTICS_ENABLED: 'false'
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: 'false'
        PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS: 'false'
        PREFECT_CLIENT_MAX_RETRIES: '9'
        PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL: INFO
  concurrency_limit: null
  parameters:
    incremental: true
  schedules:
  - slug: nightly
    cron: 0 1 * * *
    timezone: Asia/Shanghai
- name: manual
  entrypoint: opledger.flows.nightly.nightly
  description: Collects the clusters, publishes what passed, and writes the report.
  tags:
  - opledger
  work_pool:
    name: opledger
    job_variables: *id001
  concurrency_limit: null
- name: a3
  entrypoint: opledger.flows.cluster.collect
  description: Measures one stack of a cluster and records it. To publish as well, run opledger-nightly/manual.
  tags:
  - opledger
  work_pool:
    name: opledger-a3
    job_variables: *id001
  concurrency_limit: null
  parameters:
    cluster: a3
- name: a2
  entrypoint: opledger.flows.cluster.collect
  description: Measures one stack of a cluster and records it. To publish as well, run opledger-nightly/manual.
  tags:
  - opledger
  work_pool:
    name: opledger-a2
    job_variables: *id001
  concurrency_limit: null
  parameters:
    cluster: a2
