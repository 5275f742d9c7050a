"""What a stack's own measurements are published as for each reader. The newer one is known from its source alone."""

import pytest
import yaml
from made_up import CPU, case, record, rows, timed
from newer_database import V23, V27
from their_database import AVERAGE

from opledger.simulators.tensorcast.database.verify import verify
from opledger.simulators.tensorcast.mapping.checks import contract_findings
from opledger.simulators.tensorcast.mapping.generate import kernels_of, mapping_for
from opledger.simulators.tensorcast.mapping.rules.user import save_answers_ranges
from opledger.simulators.tensorcast.mapping.rules.vocabulary import unmodelled_mode
from opledger.storage.location import store_at
from opledger.tasks.publishing.publish import publish


def choose(directory, text):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "overrides.yaml").write_text(text)
    return directory


def entry(mapping, name):
    return mapping["operator_mappings"][f"tensor_cast.{name}.default"]


def decode(batch):
    inputs = f"bf16[{batch},4,128]; bf16[32,128,256]; bf16[32,128,256]"
    return timed(case("FusedInferAttentionScore", inputs, avg_seq_len=200), 10 + batch)


@pytest.mark.parametrize("stack", [CPU, V23, V27], ids=str)
def test_the_default_mapping_is_for_the_older_reader_and_has_what_the_newer_needs_too(stack):
    mapping = mapping_for(stack)
    assert mapping["reader"] == "84fec85"
    assert not any(map(unmodelled_mode, mapping["operator_mappings"].values()))
    for name in ("mla_kv_projection", "mla_q_absorb_projection", "mla_v_up_projection"):
        assert entry(mapping, name)["decomposer"] and entry(mapping, f"{name}_quant")["composite"]
    assert entry(mapping, "mla_merge_phase_outputs")["zero_cost"]
    assert "compute_subcategory" not in entry(mapping, "dynamic_quantize_symmetric")
    assert kernels_of(entry(mapping, "grouped_matmul_quant_int4_swiglu"))[0].endswith("V2") == (stack != CPU)


def test_the_newer_readers_rules_apply_once_it_is_chosen(tmp_path):
    mapping = mapping_for(V27, choose(tmp_path, "reader: 04861ff"))
    assert mapping["provenance"]["rules"][-3:] == ["vllm0.23-newer", "vllm0.27-newer", "overrides.yaml"]
    assert (mapping["reader"], entry(mapping, "compressor")["query_mode"]) == ("04861ff", "v4_physical")
    assert entry(mapping, "linear_attn_chunk_gated_delta_rule")["kernel_type"] == "ChunkKdaFwd"
    assert entry(mapping, "grouped_matmul_quant_int4")["expected_input_dtypes"] == ["INT8", "DT_INT4"]
    assert [each for each in contract_findings(mapping, "") if "torch_npu_reference" not in each.message] == []


def test_an_override_with_a_mode_or_key_of_its_own_is_published_with_a_warning(tmp_path):
    store, own = store_at(tmp_path), {"kernel_type": "Mine", "query_mode": "elementwise_v2", "tile_policy": 3}
    choose(store.rules(CPU), yaml.safe_dump({"operator_mappings": {"mine.op.default": own}}))
    record(store, CPU, timed(case("RmsNorm", "bf16[8,64]; bf16[64]"), 7))
    (warning,) = (each for each in publish(store).findings if each.check == "unknown-key")
    assert warning.severity == "warning" and "elementwise_v2" in warning.message and "tile_policy" in warning.message


@pytest.mark.parametrize(("reader", "exact"), [("84fec85", ["", ""]), ("04861ff", ["26", "11"])])
def test_the_newer_reader_tells_batches_apart_and_gets_no_copy_that_it_cannot_see(tmp_path, reader, exact):
    store = store_at(tmp_path)
    save_answers_ranges(choose(store.rules(CPU), f"reader: {reader}"))
    swiglu = (timed(case("SwiGlu", f"bf16[{tokens},64]"), tokens) for tokens in (3, 100))
    norms = (timed(case("AddRmsNormBias", f"bf16[{n},64]; bf16[{n},64]; bf16[64]"), n) for n in (3, 100))
    record(store, CPU, decode(1), decode(16), *swiglu, *norms)
    findings, directory = publish(store).findings, store.database / str(CPU)
    tables = {path.stem: rows(path) for path in directory.glob("*.csv")}
    assert [row[AVERAGE] for row in tables["FusedInferAttentionScore"][:2]] == exact
    hidden = any(row.get("Median Duration(us)") for table in tables.values() for row in table)
    assert hidden == (reader == "84fec85") != any(each.check == "reader" for each in findings)
    assert "respelled_add_rms_norm" in tables
    assert [each for each in verify(directory) if each.severity == "error"] == []


def test_publishing_ranges_for_the_newer_reader_warns_that_the_delta_rule_goes_unanswered(tmp_path):
    store = store_at(tmp_path)
    save_answers_ranges(choose(store.rules(CPU), "reader: 04861ff"))
    record(store, CPU, timed(case("CausalConv1dPrefill", "bf16[16,96]; bf16[4,96]"), 7))
    (warning,) = (each for each in publish(store).findings if each.check == "reader")
    assert warning.severity == "warning" and "at any size those of delta-rule attention" in warning.message
    assert not list((store.database / str(CPU)).glob("respelled_*"))
