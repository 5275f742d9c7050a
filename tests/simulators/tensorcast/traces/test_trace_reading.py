import codecs
import contextlib
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import A3
from simulated import Text, dense_model, event, mm, t, weight, write

from opledger.core.errors import InputError
from opledger.core.tensors import TensorSpec
from opledger.simulators.tensorcast.traces import read_trace, reader, reprs
from opledger.simulators.tensorcast.traces.calls import Values


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (t(4, 8), TensorSpec((4, 8), "bf16")),
        (t(4, dtype="float32"), TensorSpec((4,), "fp32")),
        (weight(16), TensorSpec((16,), "bf16")),
        ("tensor(..., device='meta', size=(2, 3), grad_fn=<AddBackward0>)", TensorSpec((2, 3), "fp32")),
        ("tensor([], size=(0, 64), dtype=torch.int8)", TensorSpec((0, 64), "int8")),
        ("tensor(1.)", TensorSpec((), "fp32")),
        ("tensor([ 0, 2048],\n       dtype=torch.int32)", Values((0, 2048))),
        ("tensor([9, 9, 9,  ..., 9, 9, 9])", Values((9,) * 6, elided=True)),
        (
            f"torch.return_types.topk(\nvalues={t(2)},\nindices={t(3)})",
            (TensorSpec((2,), "bf16"), TensorSpec((3,), "bf16")),
        ),
        ("([-1, None], 1e-06, True, 'tanh')", ((-1, None), 1e-6, True, "tanh")),
    ],
)
def test_a_repr_is_read_with_float16_as_bf16(text, value):
    assert reprs.parse(text) == value


@pytest.mark.parametrize(
    "code", ["open({0!r}, 'w')", "tensor(__import__('os').mkdir({0!r}))", 'f"{{open({0!r}, chr(119))}}"']
)
def test_a_repr_is_never_evaluated(tmp_path, code):
    witness = tmp_path / "witness"
    text = Text(code.format(str(witness)))
    (call,) = read_trace(write(tmp_path / "trace.json", [event("aten.mm", [text, t(4, 4)], text)])).calls
    assert not witness.exists()
    assert call.inputs == (TensorSpec((4, 4), "bf16"),)


@given(st.lists(st.sampled_from([*"()[]{},:-.<>' 0", "tensor(", "...", "size=", "torch.", "dtype=", "b'", t(3)])))
def test_any_text_is_read_or_refused_as_a_value_error(pieces):
    with contextlib.suppress(ValueError):
        args, kwargs = reprs.parse_inputs(f"({''.join(pieces)},) kwargs: {{}}")
        assert isinstance(args, tuple)
        assert isinstance(kwargs, dict)


def test_repeated_calls_are_kept_once_with_their_count_time_and_order(planner):
    trace = planner.trace([mm(4, 8, 8, dur=3), mm(5, 8, 8, dur=1), mm(4, 8, 8, dur=4)])
    assert (trace.counts, trace.times_us, list(trace.order)) == ((2, 1), (7, 1), [0, 1, 0])


def test_a_second_performance_model_does_not_double_the_calls(planner):
    trace = planner.trace([mm(4, 8, 8, dur=3), mm(4, 8, 8, dur=90) | {"pid": 1}])
    assert (trace.counts, trace.times_us) == ((1,), (3,))


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("saved.json.gz", gzip.compress),
        ("SAVED.JSON.GZ", gzip.compress),
        ("saved.json", lambda data: codecs.BOM_UTF8 + data),
        ("saved.json", lambda data: json.dumps(json.loads(data), indent=2).replace("\n", "\r\n").encode()),
    ],
    ids=["gzip", "capitals", "byte order mark", "reformatted"],
)
def test_a_trace_saved_another_way_reads_the_same(tmp_path, name, saved):
    plain = write(tmp_path / "plain.json", dense_model(2, 1, 9))
    (tmp_path / name).write_bytes(saved(plain.read_bytes()))
    assert read_trace(tmp_path / name).calls == read_trace(plain).calls


def events(*items):
    return json.dumps({"traceEvents": items}).encode()


WHOLE = events(mm(4, 8, 8))
MISS_REPORT = json.dumps({"m1": {"m1_hit": 0}, "misses": [{"func_name": "aten.mm.default", "tc_shapes": [[4, 8]]}]})


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("absent.json", None, "No such file"),
        ("empty.json", b"", "is empty"),
        ("empty.jsonl", b"", "is empty"),
        ("cut.json", WHOLE[:-20], "not whole JSON"),
        ("cut.json.gz", gzip.compress(WHOLE)[:-20], "cannot be read"),
        ("plain.json.gz", WHOLE, "Not a gzipped file"),
        ("zipped.json", gzip.compress(WHOLE), "must end in .gz"),
        ("wide.json", WHOLE.decode().encode("utf-16"), "UTF-8"),
        ("other.json", b'{"traceEvents": []}', "--chrome-trace-file"),
        ("profile.json", events({"ph": "X", "name": "aten::mm", "dur": 1, "args": {}}), "event 0: needs"),
        ("negative.json", events(mm(4, 8, 8), mm(4, 8, 8, dur=-1)), "event 1: its duration is -1"),
        ("text.json", events(mm(4, 8, 8, dur="3")), "a number dur"),
        ("repr.json", events(event("aten.mm", [Text("tensor(")])), "is not a repr"),
        ("deep.json", events(event("aten.mm", [Text("[" * 5000 + "]" * 5000)])), "is not a repr"),
        ("long.json", events(event("aten.mm", [Text("1," * 2**20)])), "over the limit"),
        ("misses.json", MISS_REPORT.encode(), "is a miss report, which lacks dtypes"),
        ("misses.json", MISS_REPORT.encode(), "--chrome-trace-file"),
        ("later.jsonl", b'{"schema_version": 2}', "line 1: schema_version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(opledger, tmp_path, name, content, words):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    result = opledger("plan", "--stack", A3, "--trace", name)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert name in result.err
    assert words in result.err


def test_too_many_distinct_calls_are_refused_before_the_rest_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_DISTINCT_CALLS", 3)
    with pytest.raises(InputError, match="more than 3 distinct calls"):
        read_trace(write(tmp_path / "trace.json", [*(mm(rows, 8, 8) for rows in range(1, 5)), "not an event"]))
