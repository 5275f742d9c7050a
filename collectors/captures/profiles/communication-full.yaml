description: >
  All that msprof's own communication test expects: an allReduce and a Fill, profiled with every system switch on,
  by an exporter with the newest database schema.
extends: communication

parameters:
  ranks: {default: 2}
  chip: {default: A3}

tables:
  op_summary:
    exact_columns: true
    columns: [Device_id, Model ID, Task ID, Stream ID, Task Start Time(us), Task Duration(us), Task Wait Time(us),
      Block Num, Mix Block Num]
    rows:
      - match: {Op Name: "*allReduce*"}
      - match: {OP Type: "*allReduce*", Task Type: COMMUNICATION}
      - match: {Task Type: AI_VECTOR_CORE}
    non_negative: [Device_id, Model ID, Task Start Time(us), Task Duration(us), Task Wait Time(us)]
  op_statistic:
    exact_columns: true
    columns: [Device_id, OP Type, Core Type, Count, Total Time(us), Min Time(us), Avg Time(us), Max Time(us), Ratio(%)]
    rows:
      - {match: {OP Type: Fill, Core Type: AI_VECTOR_CORE}, exact: true}
    non_negative: [Count, Total Time(us), Min Time(us), Avg Time(us), Max Time(us), Ratio(%)]
  communication_statistic:
    exact_columns: true
    columns: [Device_id, OP Type, Count, Total Time(us), Min Time(us), Avg Time(us), Max Time(us), Ratio(%)]
    non_negative: [Device_id, Count, Total Time(us), Min Time(us), Avg Time(us), Max Time(us), Ratio(%)]
  api_statistic:
    exact_columns: true
    columns: [Device_id, Level, API Name, Time(us), Count, Avg(us), Min(us), Max(us), Variance]
    non_negative: [Time(us), Count, Avg(us), Min(us), Max(us), Variance]
  task_time:
    exact_columns: true
    columns: [Device_id, kernel_name, kernel_type, stream_id, task_id, task_time(us), task_start(us), task_stop(us)]
    non_negative: [stream_id, task_id, task_time(us), task_start(us), task_stop(us)]
  l2_cache:
    exact_columns: true
    columns: [Device_id, Stream Id, Task Id, Hit Rate, Victim Rate, Op Name]
    non_negative: [Stream Id, Task Id, Victim Rate]
  soc_pmu:
    when: {chip: [A2, A3, "950"]}
    exact_columns: true
    columns: [Device_id, Stream Id, Task Id, TLB Hit Rate, TLB Miss Rate, Op Name]
    non_negative: [Stream Id, Task Id, TLB Hit Rate, TLB Miss Rate]
  hbm:
    exact_columns: true
    columns: [Device_id, Metric, Read(MB/s), Write(MB/s)]
    non_negative: [Read(MB/s), Write(MB/s)]
  llc_read_write:
    exact_columns: true
    columns: [Device_id, Mode, Task, Hit Rate(%), Throughput(MB/s)]
    non_negative: [Hit Rate(%), Throughput(MB/s)]
  npu_mem:
    exact_columns: true
    columns: [Device_id, event, ddr(KB), hbm(KB), memory(KB), timestamp(us)]
    non_negative: [ddr(KB), hbm(KB), memory(KB), timestamp(us)]
  npu_module_mem:
    exact_columns: true
    columns: [Device_id, Component, Timestamp(us), Total Reserved(KB), Device]
    rows:
      - {match: {Component: APP}, exact: true}
    non_negative: [Timestamp(us), Total Reserved(KB)]

timeline:
  events:
    - match: {cat: HostToDevice}
    - match: {name: "*allReduce*"}

logs:
  required: true

database:
  values:
    - {table: COMMUNICATION_OP, column: rankSize, equals: "${ranks}"}
  exact_columns: true
  tables:
    ACC_PMU: {columns: [accId, readBwLevel, writeBwLevel, readOstLevel, writeOstLevel, timestampNs, deviceId]}
    AICORE_FREQ: {columns: [deviceId, timestampNs, freq, dieId]}
    CANN_API: {columns: [startNs, endNs, type, globalTid, connectionId, name]}
    COMMUNICATION_OP:
      columns: [opName, startNs, endNs, connectionId, groupName, opId, relay, retry, dataType, algType, count, opType,
        deviceId, rankSize]
    COMMUNICATION_TASK_INFO:
      columns: [name, globalTaskId, taskType, planeId, groupName, notifyId, rdmaType, srcRank, dstRank, transportType,
        size, dataType, linkType, opId, isMaster, bandwidth]
    COMPUTE_TASK_INFO:
      columns: [name, globalTaskId, blockNum, mixBlockNum, taskType, opType, inputFormats, inputDataTypes,
        inputShapes, outputFormats, outputDataTypes, outputShapes, attrInfo, opState, hf32Eligible, gridDim, blockDim]
    ENUM_API_TYPE: {columns: [id, name]}
    ENUM_HCCL_DATA_TYPE: {columns: [id, name]}
    ENUM_HCCL_LINK_TYPE: {columns: [id, name]}
    ENUM_HCCL_RDMA_TYPE: {columns: [id, name]}
    ENUM_HCCL_TRANSPORT_TYPE: {columns: [id, name]}
    ENUM_MEMCPY_OPERATION: {columns: [id, name]}
    ENUM_MODULE: {columns: [id, name]}
    ENUM_MSTX_EVENT_TYPE: {columns: [id, name]}
    ENUM_OVERLAP_ANALYSIS_TYPE: {columns: [id, name]}
    HBM: {columns: [deviceId, timestampNs, bandwidth, hbmId, type]}
    HCCS:
      when: {chip: [910A, A2, A3]}
      columns: [deviceId, timestampNs, txThroughput, rxThroughput]
    HOST_INFO: {columns: [hostUid, hostName]}
    LLC: {columns: [deviceId, llcId, timestampNs, hitRate, throughput, mode]}
    MEMCPY_INFO: {columns: [globalTaskId, size, memcpyOperation]}
    META_DATA: {columns: [name, value]}
    NETDEV_STATS:
      columns: [deviceId, timestampNs, macTxPfcPkt, macRxPfcPkt, macTxByte, macTxBandwidth, macRxByte, macRxBandwidth,
        macTxBadByte, macRxBadByte, roceTxPkt, roceRxPkt, roceTxErrPkt, roceRxErrPkt, roceTxCnpPkt, roceRxCnpPkt,
        roceNewPktRty, nicTxByte, nicTxBandwidth, nicRxByte, nicRxBandwidth]
    NIC:
      when: {chip: [910A, A2, A3]}
      columns: [deviceId, timestampNs, bandwidth, rxPacketRate, rxByteRate, rxPackets, rxBytes, rxErrors, rxDropped,
        txPacketRate, txByteRate, txPackets, txBytes, txErrors, txDropped, funcId]
    NPU_INFO: {columns: [id, name]}
    NPU_MEM: {columns: [type, ddr, hbm, timestampNs, deviceId]}
    NPU_MODULE_MEM: {columns: [moduleId, timestampNs, totalReserved, deviceId]}
    OVERLAP_ANALYSIS: {columns: [id, deviceId, startNs, endNs, type]}
    PCIE:
      columns: [deviceId, timestampNs, txPostMin, txPostMax, txPostAvg, txNonpostMin, txNonpostMax, txNonpostAvg,
        txCplMin, txCplMax, txCplAvg, txNonpostLatencyMin, txNonpostLatencyMax, txNonpostLatencyAvg, rxPostMin,
        rxPostMax, rxPostAvg, rxNonpostMin, rxNonpostMax, rxNonpostAvg, rxCplMin, rxCplMax, rxCplAvg]
    QOS: {columns: [deviceId, eventName, bandwidth, timestampNs, dieId]}
    RANK_DEVICE_MAP: {columns: [rankId, deviceId]}
    ROCE:
      when: {chip: [910A, A2, A3]}
      columns: [deviceId, timestampNs, bandwidth, rxPacketRate, rxByteRate, rxPackets, rxBytes, rxErrors, rxDropped,
        txPacketRate, txByteRate, txPackets, txBytes, txErrors, txDropped, funcId]
    SESSION_TIME_INFO: {columns: [startTimeNs, endTimeNs]}
    SIO:
      when: {chip: [A3, "950"]}
      columns: [deviceId, name, timestampNs, rxReq, rxRsp, rxSnp, rxDat, txReq, txRsp, txSnp, txDat]
    SOC_BANDWIDTH_LEVEL: {columns: [l2BufferBwLevel, mataBwLevel, timestampNs, deviceId]}
    STRING_IDS: {columns: [id, value]}
    TASK:
      columns: [startNs, endNs, deviceId, connectionId, globalTaskId, globalPid, taskType, contextId, streamId,
        taskId, modelId]
    TASK_PMU_INFO: {columns: [globalTaskId, name, value]}
