description: The capture is whole and holds real kernels. Any level, chip and version passes.

parameters:
  captures: {}

captures: ${captures}

# Completeness, the kernel table, the cross-checks, the timeline's syntax and the logs need no rule.
tables:
  op_statistic:
    required: false
    non_negative: [Count, Total Time(us), Min Time(us), Avg Time(us), Max Time(us)]
  communication_statistic:
    required: false
    non_negative: [Count, Total Time(us), Min Time(us), Avg Time(us), Max Time(us)]
  api_statistic:
    required: false
    non_negative: [Count, Time(us)]
  task_time:
    required: false
