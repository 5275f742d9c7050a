"""An engine's time outside its kernels. Only a run with an engine can measure these, and they launch nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

from opledger.collectors.operators import Case, Operator, TensorSpec, expect, integer_attributes, require, slots
from opledger.collectors.operators.engine import LAYER_OVERHEAD, STEP_OVERHEAD
from opledger.collectors.operators.tokens import TokenAxes


class _Overhead(Operator):
    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def bytes_moved(self, case: Case) -> int:
        return 0

    def footprint(self, case: Case) -> int:
        return 0

    @property
    def ascend_only(self) -> bool:
        return False

    @property
    def runs_dry(self) -> bool:
        return False


class EngineStep(_Overhead):
    """Scheduling, preparing the inputs, sampling and handing out the tokens, in a step of so many `requests`.

    The inputs are those of the step's embedding, which give the vocabulary and the new tokens. A step with one token
    for each request is a decode, and any other is a prefill.
    """

    kernel_type = STEP_OVERHEAD

    def attributes(self, case: Case) -> Mapping[str, Any]:
        return integer_attributes(case, requests=None)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        table, ids = slots(case, "the embedding table", "token ids")
        expect(table, "the table", (None, None))
        expect(ids, "the token ids", (None,))
        require(table.shape[0] > 1 and 0 < case.attrs["requests"] <= ids.numel, "needs a token for each request")
        return [TensorSpec((case.attrs["requests"],), "int64")]


class EngineLayer(_Overhead):
    """The Python of one decoder layer between its kernels, for one token. Its input only names the case."""

    kernel_type = LAYER_OVERHEAD

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        return slots(case, "token ids")
