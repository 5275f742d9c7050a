"""A kernel's table takes its microbenchmarks from one method, and says which."""

from dataclasses import replace

import pandas as pd
import pytest
import yaml
from made_up import A3, CPU, case, clock_at, record, record_in_format_1, rows, timed
from stored import add, published

from opledger.core.collective import Collective
from opledger.core.method import Method
from opledger.tasks.publishing.publish import publish

COLD = {"timing": "wall_clock", "cache": "cold", "operator_version": 1}
HOT = COLD | {"cache": "hot"}


def measure(store, times, method=COLD, recorder=record, **options):
    recorder(store, CPU, *(timed(add(tokens), time, **method) for tokens, time in times.items()), **options)


def outcome(store):
    """The published times of Add, and the warnings."""
    findings = publish(store).findings
    return published(store.database), [each.message for each in findings if each.severity != "info"]


def provenance(store, stack=CPU):
    return yaml.safe_load((store.database / str(stack) / "op_mapping.yaml").read_text())["provenance"]


def choose(store, text):
    store.rules(CPU).mkdir(parents=True, exist_ok=True)
    (store.rules(CPU) / "methods.yaml").write_text(text)


def test_a_methods_name_is_the_same_in_every_release():
    assert Method(**COLD).id == "wall_clock-cold-7ba4906c"


@pytest.mark.parametrize(
    ("method", "environment", "words"),
    [
        (HOT, {}, "cache hot, not cold"),
        (COLD | {"timing": "event"}, {}, "timing event, not wall_clock"),
        (COLD | {"operator_version": 2}, {}, "operator_version 2, not 1"),
        (COLD | {"launch": "graph"}, {}, "launch graph, not eager"),
        (COLD | {"implementation": "vllm"}, {}, "implementation vllm, not catalogue"),
        (COLD, {"NCCL_P2P_DIRECT_DISABLE": "1"}, "another value of NCCL_P2P_DIRECT_DISABLE"),
        (COLD, {"OMP_NUM_THREADS": "4"}, "another value of OMP_NUM_THREADS"),
    ],
)
@pytest.mark.parametrize("first", [record, record_in_format_1])
def test_a_small_run_by_another_method_changes_no_answer_and_is_named(store, first, method, environment, words):
    measure(store, {8: 1.0, 64: 2.0}, recorder=first)
    measure(store, {64: 9.0}, method, environment=environment)
    times, (warning,) = outcome(store)
    assert times == {8: 1.0, 64: 2.0}
    assert words in warning and "1 newer" in warning


@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "HCCL_IF_IP", "HCCL_IF_BASE_PORT", "ASCEND_HOME_PATH"])
def test_a_variable_that_does_not_bear_on_a_time_makes_no_other_method(store, name):
    measure(store, {8: 1.0, 64: 2.0}, environment={name: "0"})
    measure(store, {64: 3.0}, environment={name: "1"})
    assert outcome(store) == ({8: 1.0, 64: 3.0}, [])


@pytest.mark.parametrize("first", [record, record_in_format_1])
def test_a_method_that_has_measured_every_case_takes_the_table_over(store, first):
    measure(store, {8: 1.0, 64: 2.0}, recorder=first)
    measure(store, {8: 3.0, 64: 4.0}, HOT)
    assert outcome(store) == ({8: 3.0, 64: 4.0}, [])
    stated = {"settings": [], "launch": "eager", "implementation": "catalogue", "kernels": ["Add"]}
    assert provenance(store)["methods"] == {Method(**HOT).id: HOT | stated}
    measure(store, {8: 5.0})
    assert outcome(store)[0] == {8: 3.0, 64: 4.0}


def test_a_larger_run_takes_the_table_over_and_names_what_is_left_out(store):
    measure(store, {1: 1.0}, HOT)
    measure(store, {8: 3.0, 64: 4.0})
    times, (warning,) = outcome(store)
    assert times == {8: 3.0, 64: 4.0} and "1 older" in warning


def test_a_new_case_by_a_method_that_was_replaced_does_not_bring_it_back(store):
    measure(store, dict.fromkeys(range(1, 11), 100.0))
    measure(store, dict.fromkeys(range(1, 11), 50.0), HOT)
    measure(store, {11: 100.0})
    times, (warning,) = outcome(store)
    assert times == dict.fromkeys(range(1, 11), 50.0) and "1 newer" in warning


def test_a_newer_time_that_is_left_out_is_named_also_after_later_runs(store):
    measure(store, {8: 1.0, 16: 2.0, 64: 3.0})
    measure(store, {64: 9.0}, HOT)
    measure(store, {8: 4.0})
    times, (warning,) = outcome(store)
    assert times == {8: 4.0, 16: 2.0, 64: 3.0} and "1 newer" in warning


@pytest.mark.parametrize("first", [record, record_in_format_1])
def test_a_table_returns_to_a_method_that_measures_it_again(store, first):
    measure(store, {8: 1.0, 64: 2.0}, recorder=first)
    measure(store, {8: 3.0, 64: 4.0}, HOT)
    measure(store, {8: 5.0, 64: 6.0}, cluster="renamed")
    assert outcome(store) == ({8: 5.0, 64: 6.0}, [])


def test_a_case_that_is_no_longer_measured_does_not_hold_the_old_method(store):
    measure(store, dict.fromkeys(range(1, 5), 1.0))
    measure(store, dict.fromkeys(range(1, 4), 2.0), environment={"OMP_NUM_THREADS": "4"})
    times, (warning,) = outcome(store)
    assert times == dict.fromkeys(range(1, 4), 2.0) and "1 older" in warning


def test_a_small_run_does_not_shrink_a_table_that_format_1_mixed(store):
    measure(store, {1: 1.0, 2: 1.0}, recorder=record_in_format_1)
    measure(store, {3: 2.0, 4: 2.0, 5: 2.0}, HOT, record_in_format_1)
    measure(store, dict.fromkeys(range(6, 16), 3.0), HOT)
    before = outcome(store)[0]
    measure(store, {3: 9.0, 4: 9.0})
    assert outcome(store)[0] == before and len(before) == 15


def test_a_user_can_have_the_newest_method_published_whatever_its_name(store):
    measure(store, {8: 1.0, 64: 2.0}, recorder=record_in_format_1)
    choose(store, "Add: newest")
    assert outcome(store) == ({8: 1.0, 64: 2.0}, [])
    for version in (2, 3):
        measure(store, {64: float(version)}, COLD | {"operator_version": version})
        assert outcome(store) == ({64: version}, [])


def test_each_kernel_has_its_own_method_and_imported_rows_fill_the_gaps(store):
    measure(store, {8: 1.0})
    record(store, CPU, timed(case("Mul", "bf16[8,64]; bf16[8,64]"), 2.0, **HOT))
    record(store, CPU, timed(add(8), 7.0, source="database"), timed(add(200), 8.0, source="database"))
    assert outcome(store) == ({8: 1.0, 200: 8.0}, [])
    kernels = {each["cache"]: each["kernels"] for each in provenance(store)["methods"].values()}
    assert kernels == {"cold": ["Add"], "hot": ["Mul"]}


def test_a_row_is_not_copied_into_a_table_of_another_method(store):
    lowered = timed(case("MatMulV2", "bf16[100,64]; bf16[32,64]"), 1.0, launched_kernels=("MatMulV3",), **HOT)
    record(store, A3, lowered, timed(case("MatMulV3", "bf16[200,64]; bf16[32,64]"), 2.0, **COLD))
    (warning,) = (finding for finding in publish(store).findings if finding.check == "method")
    assert "MatMulV2 and MatMulV3 answer the same queries" in warning.message
    caches = {
        name: [row["Cache"] for row in rows(store.database / str(A3) / f"MatMul{name}.csv")] for name in ("V2", "V3")
    }
    assert caches == {"V2": ["hot"], "V3": ["cold"]}


def test_stacks_that_share_collectives_share_one_method_and_the_order_of_recording(store):
    def reduce(stack, times, **options):
        cases = {Collective("all_reduce", "bf16", size, 2, 2).case: time for size, time in times.items()}
        record(store, stack, *(timed(*each, ranks=(0, 1), **HOT) for each in cases.items()), **options)

    other = replace(A3, version="vllm0.16.0_torch2.9.0_cann8.5")
    with clock_at(2_000_000_000):
        reduce(A3, {1024: 1.0, 2048: 2.0})
    reduce(other, {1024: 3.0})
    reduce(other, {2048: 9.0}, environment={"HCCL_BUFFSIZE": "1"})
    assert sum("HCCL_BUFFSIZE" in finding.message for finding in publish(store).findings) == 2
    table = rows(store.database / A3.device / "hccl/v8.5/hcom_allReduce_.csv")
    assert [row["Duration(us)"] for row in table] == ["3.00", "2.00"]
    assert list(provenance(store, other)["methods"]) == list(provenance(store, A3)["methods"]) == [Method(**HOT).id]


def test_a_table_that_format_1_mixed_keeps_every_answer_until_it_is_measured_again(store):
    measure(store, {8: 1.0, 16: 2.0, 64: 3.0}, recorder=record_in_format_1)
    measure(store, {64: 9.0}, HOT, record_in_format_1)
    times, (warning,) = outcome(store)
    assert times == {8: 1.0, 16: 2.0, 64: 9.0} and "mixes methods" in warning
    assert len(provenance(store)["methods"]) == 2
    measure(store, {64: 4.0})
    assert outcome(store) == ({8: 1.0, 16: 2.0, 64: 4.0}, [])


def test_no_run_unpublishes_a_case_of_format_1(store):
    measure(store, {1: 1.0}, recorder=record_in_format_1)
    measure(store, {8: 3.0, 64: 4.0}, HOT)
    times, (warning,) = outcome(store)
    assert times == {1: 1.0} and "2 newer" in warning


def test_a_row_of_format_1_that_recorded_no_method_has_the_default(store):
    measure(store, {8: 1.0, 64: 2.0}, {}, record_in_format_1)
    measure(store, {64: 3.0}, cluster="any")
    assert outcome(store) == ({8: 1.0, 64: 3.0}, [])


def test_the_remedy_that_a_warning_gives_publishes_the_other_method(store):
    measure(store, {8: 1.0, 64: 2.0}, recorder=record_in_format_1)
    measure(store, {64: 9.0}, HOT)
    (warning,) = outcome(store)[1]
    choose(store, warning.split("`")[1])
    assert outcome(store) == ({64: 9.0}, [])


@pytest.mark.parametrize(("text", "words"), [("Add: hot", "choose from wall_clock-cold-"), ("add: x", "its spelling")])
def test_a_choice_that_fits_nothing_is_named_and_changes_nothing(store, text, words):
    measure(store, {8: 1.0})
    choose(store, text)
    times, (warning,) = outcome(store)
    assert times == {8: 1.0} and words in warning


def test_a_malformed_choice_is_refused_with_its_line(store, opledger):
    measure(store, {8: 1.0})
    choose(store, "\nAdd: [hot]")
    result = opledger("publish", "--store", store.root)
    assert result.status == 2 and "methods.yaml, line 2" in result.err


def test_a_table_with_times_of_two_clusters_names_both(store):
    measure(store, {8: 1.0, 64: 2.0}, cluster="alpha")
    measure(store, {64: 3.0}, cluster="beta")
    times, (warning,) = outcome(store)
    assert times == {8: 1.0, 64: 3.0} and "alpha and beta" in warning
    assert provenance(store)["clusters"] == {"alpha": ["Add"], "beta": ["Add"]}
    assert pd.read_parquet(store.measurements).cluster.tolist() == ["alpha", "alpha", "beta"]


@pytest.mark.parametrize("last", ["captured", "adopted"])
def test_of_a_capture_and_an_adopted_profile_the_one_recorded_last_is_published(store, last):
    timers = {"captured": "kernel", "adopted": ""}
    for time, method in enumerate(sorted(timers, key=lambda method: method == last), 1):
        record(store, CPU, timed(add(8), time, source="profile", timing=timers[method], measured_at_ns=9 - time))
    publish(store)
    (row,) = rows(store.database / str(CPU) / "Add.csv")
    assert float(row["Profiling Average Duration(us)"]) == 2
