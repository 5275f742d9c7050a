"""A user's program, written for opledger 0.1.0. It must work as it stands: never edit it to make a test pass.

python program.py STORE prints, as JSON, what the store's database says of the kernels in suite.yaml.
"""

import json
import sys

from opledger import Answer, Database, InputError, NotMeasured, OpledgerError, Row

database = Database(sys.argv[1])


def ask(name, inputs, **options):
    try:
        answer = database.kernel(name, inputs, **options)
    except NotMeasured:
        return "not measured"
    except InputError:
        return "malformed"
    assert isinstance(answer, Answer) and all(isinstance(row, Row) for row in answer.rows)
    rows = [[row.inputs, row.outputs, row.source, row.latency_us] for row in answer.rows]
    return {"kind": answer.kind, "latency_us": answer.latency_us, "run_ids": answer.run_ids, "rows": rows}


try:
    collective = database.collective("all_reduce", 4096, 2, tier=0, dtype="bf16").latency_us
except OpledgerError as error:
    collective = type(error).__name__

answers = {
    "kernels": database.kernels,
    "exact": ask("UserScaledRowSum", "fp32[40,8]", outputs="fp32[40,1]", attrs={"scale": 5}),
    "between": ask("UserSoftsign", "fp32[32,64]"),
    "beyond": ask("UserSoftsign", "fp32[49,64]"),
    "malformed": ask("UserSoftsign", "fp32[32"),
    "collective": collective,
}
print(json.dumps(answers))
