import pytest
import yaml
from exported import Measured
from made_up import CPU
from simulated import mm, write

from opledger.storage.location import store_at
from opledger.storage.workloads import reference_steps


def steps_of(cluster):
    return reference_steps.read(store_at(cluster.store), CPU)


def products(step):
    """The launches of each product, by its rows and its weight's shape."""
    calls = (call for call in step.calls if call.case.kernel_type == "MatMulV2")
    return {(call.case.inputs[0].shape[0], call.case.inputs[1].shape): call.launches for call in calls}


def test_a_size_off_the_grid_is_shared_between_its_neighbours(tensorcast, tmp_path):
    (cluster := Measured(tmp_path)).model("tensorcast", batch="1-20", context="100-200", step_error=0)

    decode, prefill = steps_of(cluster)

    assert (decode.name, prefill.name) == ("decode, batch 20, context 200, TP 1", "prefill, batch 4, context 200, TP 1")
    assert {call.case.id for call in (*decode.calls, *prefill.calls)} <= set(cluster.ledger().case_id)
    by_rows = {rows: sum(n for (own, _), n in products(decode).items() if own == rows) for rows in (16, 24)}
    assert by_rows[16] == by_rows[24] == sum(products(decode).values()) / 2 > 0
    assert sum(call.share for call in decode.calls) == pytest.approx(1, abs=0.2)


def test_a_model_for_another_simulator_has_that_ones_steps(tmp_path):
    (cluster := Measured(tmp_path)).model("aiconfigurator", batch=3, context=100, phase="decode")

    (step,) = steps_of(cluster)

    assert (step.workload, step.name) == ("dense", "decode, batch 3, context 100, TP 1, for aiconfigurator")
    assert products(step)[3, (2 * 640, 192)] == 2
    assert sum(call.share for call in step.calls) + sum(step.unanswered.values()) == pytest.approx(1)


def test_a_trace_is_a_step_with_what_cannot_be_measured_and_a_damaged_file_is_passed_over(tmp_path):
    cluster = Measured(tmp_path)
    unknown = mm(4, 64, 64, dur=10) | {"name": "tensor_cast.unheard_of.default"}
    write(tmp_path / "decode.json", [*[mm(4, 64, 128, dur=10)] * 3, unknown])
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | {"suites": [], "traces": "decode.json"}))
    cluster.run()

    (step,) = steps_of(cluster)

    assert (step.workload, products(step)) == ("decode.json", {(4, (128, 64)): 3})
    assert step.unanswered == {"tensor_cast.unheard_of.default": 0.25}
    next(cluster.store.glob("rules/*/*/*/steps/*.json")).write_text("[{}]")
    assert steps_of(cluster) == []
