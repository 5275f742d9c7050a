import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import Table

from opledger.collectors.ascend.attribution import Attribution, Unattributable
from opledger.collectors.worker.markers import MAX_CASES, marker_shape, read_marker


def kernel(microseconds, name="Attention", shapes="16,8,128"):
    fixed = {"name": name, "duplicate": False, "core_type": "MIX_AIC", "op_state": "dynamic"}
    return fixed | {"kernel_type": name, "duration_us": microseconds, "input_shapes": shapes}


def marker(serial, closing):
    return kernel(1.0, "Neg", ",".join(map(str, marker_shape(serial, closing))))


def capture(times, calls=3):
    """Cases of one shape, each with a warm-up and with a flush before every call."""
    for serial, microseconds in enumerate(times):
        yield kernel(5000.0)
        for _ in range(calls):
            yield from (kernel(77.0, "ReduceSum"), marker(serial, False), kernel(microseconds), marker(serial, True))


def attribution_of(rows):
    return Attribution(Table.from_pylist([{"start_ns": at * 10**7} | row for at, row in enumerate(rows)]))


def test_kernels_that_overlap_count_once():
    overlapping = [kernel(us) | {"start_ns": ns} for ns, us in ((0, 30.0), (2000, 60.0), (10_000, 40.0), (70_000, 5.0))]
    attribution = attribution_of([marker(0, False), *overlapping, marker(0, True)])
    assert attribution.times(0, "Attention", 1).samples_us == [67]


def test_every_serial_number_is_read_back_from_its_marker():
    for serial in range(MAX_CASES):
        assert read_marker(marker(serial, closing=bool(serial % 2))["input_shapes"]) == (serial, bool(serial % 2))


def test_cases_of_one_shape_keep_their_own_times():
    attribution = attribution_of(capture([900.0, 20.0]))
    assert [attribution.times(serial, "Attention", 3).samples_us for serial in (0, 1)] == [[900] * 3, [20] * 3]


@given(st.sets(st.integers(0, 51), max_size=12))
def test_whichever_rows_are_dropped_a_case_is_right_or_refused(dropped):
    times = [10.0, 20.0, 30.0, 40.0]
    attribution = attribution_of(row for at, row in enumerate(capture(times)) if at not in dropped)
    for serial, microseconds in enumerate(times):
        marked = {13 * serial + 4 * call + offset for call in range(3) for offset in (2, 3, 4)}
        if marked & dropped:
            with pytest.raises(Unattributable):
                attribution.times(serial, "Attention", 3)
        else:
            assert attribution.times(serial, "Attention", 3).samples_us == [microseconds] * 3
