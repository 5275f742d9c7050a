import pytest
from made_up import case
from published import HEADER, foreign, foreign_product, inputs
from their_database import attention, collective, norm, write_database

from opledger import Database
from opledger.core.collective import Collective
from opledger.simulators.tensorcast.lookup.search import find_rows
from opledger.simulators.tensorcast.lookup.tables import Tables


def latencies(directory, cases, **options):
    matches = find_rows(Tables(directory), cases, **options)
    return [matches[each].latency_us if each in matches else None for each in cases]


def test_interpolation_only_adds_to_the_exact_rows(tmp_path):
    lines = [
        HEADER,
        foreign_product(256, 0),
        foreign_product(128, 30),
        foreign_product(64, 10),
        foreign_product(64, 99),
    ]
    directory = foreign(tmp_path / "database", MatMulV2=lines)
    cases = [case("MatMulV2", inputs(tokens)) for tokens in (64, 96, 128, 256)]
    assert latencies(directory, cases) == [10, None, 30, None]
    assert latencies(directory, cases, interpolate=True) == [10, 20, 30, None]


@pytest.mark.parametrize("interpolate", [False, True])
def test_of_rows_that_the_simulator_cannot_tell_apart_the_first_answers(tmp_path, interpolate):
    rows = [collective(1024, 5) | {"dtype": "DT_FLOAT"}, collective(1024, 9)]
    reduction = Collective("all_reduce", "bf16", 1024, 16, 1).case
    assert latencies(write_database(tmp_path, hcom_allReduce_=rows), [reduction], interpolate=interpolate) == [5]


def test_a_table_without_a_usable_row_answers_nothing(tmp_path):
    directory = write_database(tmp_path, RmsNorm=[norm(4), norm(4, 5, **{"Input Shapes": "N/A"})])
    assert latencies(directory, [case("RmsNorm", "bf16[4,64]; bf16[64]")], interpolate=True) == [None]


def two_rows_differing_in(directory, column):
    rows = [attention(200, time, **{f"Runtime {column}": value}) for time, value in ((5, "a"), (9, "b"))]
    return Database(write_database(directory, FusedInferAttentionScore=rows))


@pytest.mark.parametrize("column", ["case_id", "source_profile", "block_table_shape", "operator_input_shapes_raw"])
def test_a_column_that_only_describes_a_row_is_no_attribute(tmp_path, column):
    database = two_rows_differing_in(tmp_path, column)
    answer = database.kernel("FusedInferAttentionScore", "bf16[2,4,16]", attrs={"avg_seq_len": 200})
    assert (answer.latency_us, answer.rows[0].attrs) == (5, {"avg_seq_len": 200})


@pytest.mark.parametrize("column", ["attn_state", "phase", "keep_raw"])
def test_any_other_column_tells_rows_apart(tmp_path, column):
    database = two_rows_differing_in(tmp_path, column)
    answer = database.kernel("FusedInferAttentionScore", "bf16[2,4,16]", attrs={"avg_seq_len": 200, column: "b"})
    assert answer.latency_us == 9
