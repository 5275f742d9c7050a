"""A declaration alone gives an operator its mapping entry, its padded sizes and its place in a sweep."""

from pathlib import Path

import pytest
import yaml
from made_up import A3, CPU
from simulated import CATALOGUE, attention, event, ids, t, write

from opledger.collectors.operators.catalogue import load_catalogue, served_by_built_ins, served_by_plugins
from opledger.core.case import Case
from opledger.core.tensors import parse_specs
from opledger.simulators.tensorcast.traces.padding import padded_cases

HEADER = """
from opledger.collectors.operators import Operator, TensorSpec, expect, requested, slots
from opledger.collectors.operators.builtin.unary import Tanh

class Lax(Operator):
    def outputs(self, case):
        return case.inputs[:1]

    def portable(self, case, tensors):
        return lambda: tensors[0]

class Linear(Lax):
    def outputs(self, case):
        x, weight = slots(case, "x", "weight")
        expect(weight, "the weight", (None, x.shape[1]))
        return [TensorSpec((x.shape[0], weight.shape[0]), x.dtype)]

class Converts(Lax):
    def outputs(self, case):
        return [TensorSpec(case.inputs[0].shape, requested(case, "the dtype").dtype)]
"""
X = t(1, 48, 192)
TANH = event("aten.tanh", [X], X)


def declared(parent, name="Mine", serves=None, body=""):
    served = f"serves = ({serves!r},)" if serves else ""
    return f"{HEADER}\nclass Declared({parent}):\n    kernel_type = {name!r}\n    {served}\n    {body}\n"


@pytest.fixture
def catalogue(tmp_path):
    def load(source):
        (tmp_path / "mine.py").write_text(source)
        return load_catalogue([str(tmp_path / "mine.py")])

    return load


@pytest.fixture
def plan(opledger, tmp_path):
    def run(events, source=None, **sizes):
        write(tmp_path / "trace.json", events)
        (tmp_path / "mine.py").write_text(source or "")
        suite = {"plugins": ["mine.py"] if source else [], "traces": [{"trace": "trace.json", **sizes}]}
        (tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite))
        return opledger("plan", "--stack", CPU, "--store", "store", "--suite", "suite.yaml", "--json")

    return run


def spelled(case):
    return "; ".join(map(str, case.inputs))


def planned(result):
    assert result.json["unsupported"] == []
    cases = (case for case in result.json["cases"] if "avg_seq_len" not in case["attrs"])
    return [f"{case['kernel_type']} {spelled(Case.from_json(case | {'attrs': '{}'}))}" for case in cases]


def override(tmp_path, entries):
    rules = tmp_path / "store/rules" / str(CPU)
    rules.mkdir(parents=True)
    (rules / "overrides.yaml").write_text(yaml.safe_dump({"operator_mappings": entries}))


def test_what_a_built_in_kernel_serves_is_in_the_mapping_of_an_empty_store(opledger):
    entries = yaml.safe_load(opledger("mapping", "--stack", CPU).out)["operator_mappings"]
    served = served_by_built_ins()
    assert served["aten.tanh.default"] == "Tanh"
    assert {op: entries[op] for op in served} == {
        op: {"kernel_type": kernel, "origin": "inherited"} for op, kernel in served.items()
    }


def test_the_example_plugin_gets_padded_sizes_and_is_swept(plan):
    source = (Path(__file__).parents[4] / "examples/softplus.py").read_text()
    events = [attention(48, 1, 9), event("aten.softplus", [X], X)]
    assert planned(plan(events, source)) == ["MySoftplus bf16[48,192]", "MySoftplus bf16[64,192]"]
    assert planned(plan(events, source, tokens=[40])) == [f"MySoftplus bf16[{size},192]" for size in (40, 48, 64)]


def test_a_sweep_grows_a_plugins_residual_and_positions_but_not_its_weight(plan):
    events = [attention(48, 1, 9), event("mine", [X, 0.5, X, t(192), ids(48)], X)]
    result = plan(events, declared("Lax", serves="tensor_cast.mine.default"), tokens=[128])
    assert planned(result) == ["Mine bf16[128,192]; bf16[128,192]; bf16[192]; int64[128]"]


@pytest.mark.parametrize(
    ("parent", "name", "inputs", "largest"),
    [
        ("Lax", "Mine", "bf16[48,8]; bf16[48,8]", "bf16[64,8]; bf16[64,8]"),
        ("Lax", "Mine", "bf16[48,8]; bf16[48,1]; int64[48]", "bf16[64,8]; bf16[64,1]; int64[64]"),
        ("Lax", "Mine", "bf16[48,48]; bf16[48]", "bf16[64,48]; bf16[48]"),
        ("Lax", "Mine", "bf16[1,8]; bf16[1,8]; bf16[1]", "bf16[64,8]; bf16[64,8]; bf16[1]"),
        ("Lax", "Mine", "bf16[8]; bf16[48,8]", "bf16[8]; bf16[64,8]"),
        ("Linear", "Mine", "bf16[48,8]; bf16[24,8]", "bf16[64,8]; bf16[24,8]"),
        ("Linear", "Mine", "bf16[48,8]; bf16[48,8]", "bf16[64,8]; bf16[48,8]"),
        ("Converts", "Mine", "bf16[48,8]", "bf16[64,8]"),
        ("Lax", "GatherV2", "bf16[48,8]; int64[20]", "bf16[48,8]; int64[64]"),
        ("Lax", "Mul", "bf16[48,48]; bf16[48]", "bf16[64,48]; bf16[48]"),
        ("Tanh", "Neg", "bf16[48,8]", None),
    ],
)
def test_the_padded_sizes_of_a_plugin_that_declares_no_axes(catalogue, parent, name, inputs, largest):
    operator = catalogue(declared(parent, name))[name]
    outputs = parse_specs("fp32[48,8]") if parent == "Converts" else ()
    case = operator.complete(Case.of(name, parse_specs(inputs), outputs))
    larger = padded_cases(case, operator)
    assert (spelled(larger[-1]) if larger else None) == largest
    assert all(each.outputs[0].dtype == case.outputs[0].dtype for each in larger)


def test_a_replacement_may_declare_other_axes(plan):
    source = declared("Lax", "Tanh", body="def token_axes(self, case): return {0: 1}")
    assert planned(plan([event("aten.tanh", [t(3, 48)], t(3, 48))], source)) == ["Tanh bf16[3,48]", "Tanh bf16[3,64]"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("def token_axes(self, case): return [0]", "must give an axis for each slot"),
        ("def token_axes(self, case): return {0: 2}", "names axis 2, which bf16[48,192] lacks"),
        ("def token_axes(self, case): return 1 / 0", "token_axes failed: ZeroDivisionError"),
        ("def with_tokens(self, case, tokens): return 1 / 0", "with_tokens failed: ZeroDivisionError"),
    ],
)
def test_a_slip_in_a_plugins_axes_is_named(plan, body, words):
    result = plan([TANH], declared("Lax", "Tanh", body=body))
    assert result.status == 2
    assert words in " ".join(result.err.split())


def test_a_plugins_attention_kernel_gets_no_padded_sizes(plan, tmp_path):
    entry = {"kernel_type": "Mine", "query_mode": "attention_special"}
    override(tmp_path, {"tensor_cast.attention.default": entry})
    cases = plan([attention(48, 1, 9)], declared("Lax", body="def attributes(self, case): return case.attrs")).json
    assert [case["kernel_type"] for case in cases["cases"]] == ["Mine"]


@pytest.mark.parametrize(
    ("source", "served", "kernel"),
    [
        (declared("Lax", serves="aten.tanh.default"), {"aten.tanh.default": "Mine"}, "Mine"),
        (declared("Tanh"), {}, "Tanh"),
        (declared("Lax", "Tanh"), {}, "Tanh"),
        (declared("Operator", serves="aten.tanh.default"), {"aten.tanh.default": "Mine"}, "Tanh"),
    ],
    ids=["takes it over", "subclass", "same name", "cannot be timed here"],
)
def test_a_plugin_takes_only_the_operators_that_it_names_itself(catalogue, plan, source, served, kernel):
    assert served_by_plugins(catalogue(source)) == served
    assert planned(plan([TANH], source)) == [f"{kernel} bf16[48,192]", f"{kernel} bf16[64,192]"]


def test_a_built_in_subclass_does_not_serve_its_parents_operators():
    assert (CATALOGUE["MatMulV2"].serves, CATALOGUE["MatMulV3"].serves) == (("aten.addmm.default",), ())


def test_an_override_wins_over_a_plugin_whether_it_replaces_or_removes(plan, tmp_path):
    override(tmp_path, {"aten.tanh.default": {"kernel_type": "Sigmoid"}, "aten.exp.default": None})
    source = declared("Lax", body="serves = ('aten.tanh.default', 'aten.exp.default')")
    result = plan([TANH, event("aten.exp", [X], X)], source).json
    assert {case["kernel_type"] for case in result["cases"]} == {"Sigmoid"}
    assert [each["op"] for each in result["unsupported"]] == ["aten.exp.default"]


@pytest.mark.parametrize("stack", [CPU, A3], ids=str)
@pytest.mark.parametrize(
    ("op", "kernel"), [("aten.gelu", "GeluV2"), ("tensor_cast.gelu", "Gelu"), ("aten.silu", "Swish")]
)
def test_gelu_and_silu_are_mapped_planned_padded_and_swept(opledger, plan, tmp_path, stack, op, kernel):
    entries = yaml.safe_load(opledger("mapping", "--stack", stack).out)["operator_mappings"]
    assert entries[f"{op}.default"]["kernel_type"] == kernel
    call = event(op, [t(1, 20, 320)], t(1, 20, 320))
    trace = write(tmp_path / "one.json", [call])
    result = opledger("plan", "--stack", stack, "--trace", trace, "--json")
    assert planned(result) == [f"{kernel} bf16[{size},320]" for size in (20, 32, 64)]
    assert planned(plan([attention(20, 1, 9), call], tokens=[128])) == [f"{kernel} bf16[128,320]"]
