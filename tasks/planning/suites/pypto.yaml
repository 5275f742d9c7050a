description: PyPTO's three kinds of dependency, together and each alone, beside the same tasks with none.

plugins: opledger.collectors.operators.custom.pypto_hazards

operators:
  - kernel: PyptoAllHazards
    inputs: &blocks fp32[CHAIN,WIDTH]
    attrs: &order {order: ORDER}
    sweep: &sizes {CHAIN: [5, 32], WIDTH: [8, 2048], ORDER: [dependent, independent]}
  - {kernel: PyptoWriteAfterWrite, inputs: *blocks, attrs: *order, sweep: *sizes}
  - {kernel: PyptoReadAfterWrite, inputs: *blocks, attrs: *order, sweep: *sizes}
  - {kernel: PyptoWriteAfterRead, inputs: *blocks, attrs: *order, sweep: *sizes}
