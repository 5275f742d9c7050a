description: A capture of collectives.
extends: default

parameters:
  ranks: {}
  # Naming the chip asks for its link tables, which need --sys-io-profiling and --sys-interconnection-profiling.
  chip: {choices: [910A, A2, A3, "950", 310P]}

ranks: ${ranks}

kernels:
  require: [collectives]

database:
  required: false
  tables:
    COMMUNICATION_OP: {columns: [opName, startNs, endNs, groupName, dataType, count, opType]}
    HCCS: {when: {chip: [910A, A2, A3]}}
    NIC: {when: {chip: [910A, A2, A3]}}
    ROCE: {when: {chip: [910A, A2, A3]}}
    SIO: {when: {chip: [A3, "950"]}}
