from pathlib import Path

import pytest
from made_up import A3, record, rows, timed
from their_database import AVERAGE, attention, collective, norm, product, row, write_database

from opledger.storage.location import store_at
from opledger.tasks.cluster.survey import assumed_shape
from opledger.tasks.planning.plan import make_plan
from opledger.tasks.running.request import Request

THEIRS = Path("theirs")
RUNTIME = {"Runtime sparse_mode": 3, "Runtime num_key_value_heads": 2, "Runtime source_profile": "last year"}


@pytest.fixture
def plan(opledger):
    def run(**tables):
        result = opledger("plan", "--stack", A3, "--suite", write_database(THEIRS, **tables), "--json")
        assert result.status == 0
        return result.json

    return run


def test_every_row_is_planned_once_whether_or_not_it_has_a_time(plan):
    made = plan(
        RmsNorm=[norm(4, 5, **{"Runtime case_id": "a"}), norm(4, 6, **{"Runtime case_id": "b"}), norm(8)],
        hcom_allReduce_=[collective(1024, 0), collective(2048, 9, ranks=2, tier=2)],
    )
    assert made["unsupported"] == []
    assert [(each["input_shapes"], len(each["ranks"])) for each in made["cases"]] == [
        ("4,64;64", 0),
        ("8,64;64", 0),
        ("512", 16),
        ("1024", 2),
    ]


@pytest.mark.parametrize("column", ["operator_input_shapes_raw", "metadata_completeness", "attn_state", "phase"])
def test_a_description_or_the_engines_state_does_not_change_the_case(plan, column):
    plain = plan(RmsNorm=[norm(4, 5)])["cases"]
    assert len(plain) == 1
    assert plan(RmsNorm=[norm(4, 5, **{f"Runtime {column}": "a"})])["cases"] == plain


def test_a_phase_that_the_simulator_compares_stays_in_the_case(plan):
    tensors = ("bf16[3,4,128]; bf16[12,16,1,128]", "int32[3,1,16]", 5)
    runtime = {"Runtime avg_seq_len": 60, "Runtime topk": 16}
    made = plan(LightningIndexer=[row(*tensors, **runtime, **{"Runtime phase": p}) for p in ("decode", "prefill")])
    assert sorted(each["attrs"]["phase"] for each in made["cases"]) == ["decode", "prefill"]


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"Mystery": [norm(4, 5), norm(8, 5)]}, "Mystery.csv:2 and 1 more rows: the catalogue has no Mystery"),
        ({"hcom_broadcast_": [collective(1024, 5)]}, "the collectives that can be measured are"),
        ({"RmsNorm": [row("bf16[4,64]; bf16[32]", "bf16[4,64]", 5)]}, "gamma must have shape [64]"),
        ({"RmsNorm": [norm(4, 5, **{"Input Shapes": "N/A"})]}, "no shape"),
        ({"RmsNorm": [norm(4, 5, **{"Runtime epsilon": 1})]}, "takes no attributes"),
        ({"RmsNorm": [norm(4, 5, **{"Runtime keep_raw": 1})]}, "takes no attributes"),
        ({"FusedInferAttentionScore": [attention("", 5)]}, "needs the attribute avg_seq_len"),
        ({"Add": [row("bf16[4,64]; bf16[4,64]", "bf16[256]", 5)]}, "answers another query"),
    ],
)
def test_rows_that_cannot_be_measured_are_listed_with_the_reason(plan, tables, reason):
    made = plan(**tables)
    (unsupported,) = made["unsupported"]
    assert (made["cases"], unsupported["op"]) == ([], *tables)
    assert reason in unsupported["reason"]


def test_measured_rows_replace_the_adopted_ones(opledger):
    tables = {
        "MatMulV2": [product(100, 5)],
        "MatMulV3": [product(200, 0, 5)],
        "RmsNorm": [norm(4, 5), norm(100)],
        "FusedInferAttentionScore": [attention(200, 5, **RUNTIME)],
        "hcom_allReduce_": [collective(1024, 5)],
    }
    directory, store = write_database(THEIRS, **tables), store_at("opledger-store")
    opledger("import", directory, "--stack", A3)
    Path("suite.yaml").write_text(f"databases: {directory}")
    request = Request("opledger-store", stack=str(A3), suites=["suite.yaml"])
    made = make_plan(request.workload, assumed_shape(request.target), store)
    record(store, A3, *(timed(planned.case, 77) for planned in made.cases), grid=(48, 8, 2))
    assert opledger("publish").status == 0
    for kernel, adopted in tables.items():
        published = rows(next((store.database / A3.device).rglob(f"{kernel}.csv")))
        assert [float(each.get(AVERAGE) or each["Duration(us)"]) for each in published] == [77] * len(adopted)
