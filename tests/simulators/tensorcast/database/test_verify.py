"""`opledger verify` on databases written by hand, each with one fault."""

import csv

import pytest
import yaml

HEADER = [f"{side} {cell}" for side in ("Input", "Output") for cell in ("Shapes", "Data Types", "Formats")]
HEADER += ["Average Duration(us)", "Runtime avg_seq_len"]
COMMUNICATION = ["message_bytes", "num_devices", "dtype", "topology_tier", "Duration(us)", "bandwidth_gbps"]
ENTRIES = {
    "aten.mm.default": {"kernel_type": "MatMulV2", "alternate_kernel_types": ["MatMulV3"]},
    "aten.add.Tensor": {"kernel_type": "Add", "query_mode": "elementwise"},
    "tensor_cast.rms_norm.default": {"kernel_type": "RmsNorm"},
    "tensor_cast.attention.default": {"kernel_type": "FusedInferAttentionScore", "query_mode": "attention_special"},
}


def row(shapes, microseconds=5, dtypes="DT_BF16;DT_BF16", context=""):
    first = [cell.split(";")[0] for cell in (shapes, dtypes)]
    return [shapes, dtypes, ";".join("ND" for _ in dtypes.split(";")), *first, "ND", microseconds, context]


@pytest.fixture
def verify(opledger, tmp_path):
    def invoke(**tables):
        mapping = {"device": "ATLAS_800_A3_752T_128G_DIE", "operator_mappings": ENTRIES}
        (tmp_path / "op_mapping.yaml").write_text(yaml.safe_dump(mapping))
        for kernel, content in tables.items():
            with (tmp_path / f"{kernel}.csv").open("w", newline="") as file:
                if isinstance(content, str):
                    file.write(content)
                else:
                    csv.writer(file).writerows([COMMUNICATION if kernel.startswith("hcom_") else HEADER, *content])
        result = opledger("verify", tmp_path, "--json")
        errors = [finding for finding in result.json["findings"] if finding["severity"] == "error"]
        assert (result.status, result.json["ok"]) == ((1, False) if errors else (0, True))
        return [(error["check"], error["place"].rpartition("/")[2]) for error in errors]

    return invoke


def test_a_sound_database_passes_in_the_profilers_quoting_and_with_rows_that_await_measurement(verify):
    products = [row('"64,512;1024,512"', 30), row("2,512;1024,512", 3), row("1,512;1024,512", 0)]
    trailing_hole = [row("4,64;64;", dtypes="DT_BF16;DT_BF16;DT_UNDEFINED")]
    assert verify(MatMulV2=products, RmsNorm=trailing_hole, hcom_allReduce_=[[1024, 2, "DT_BF16", 2, 9, 0.1]]) == []


@pytest.mark.parametrize(
    ("kernel", "content", "check", "line"),
    [
        ("MatMulV2", [row("2,512;1024,512", 3), row("64,512;1024,512", 30)], "row-order", 3),
        ("MatMulV2", [row("1,512;1024,512", 3), row("16,512;1024,512", 30)], "row-order", 3),
        ("Add", [row("1,512;1,512", 3), row("32,512;32,512", 30)], "row-order", 3),
        ("Add", [row("2,512;2,512", 3), row("64,512;64,512", 30)], "row-order", 3),
        ("RmsNorm", [row("4,64;64", 3), row("1,4,64;64", 4)], "duplicate", 3),
        ("Add", [row("4,64;4,64"), row("4,64;4,64", 9, "FLOAT;FLOAT")], "two-dtypes", 3),
        ("MatMulV2", [row("4,64;8,64"), row("4,64;8,64", 9, "FLOAT;FLOAT")], "two-dtypes", 3),
        ("RmsNorm", [row("4,64;;64", dtypes="DT_BF16;DT_UNDEFINED;DT_BF16")], "hole", 2),
        ("RmsNorm", [row("4,64;64", dtypes="FLOAT16;FLOAT16")], "dtype-spelling", 2),
        ("RmsNorm", [row("4,64;64", dtypes="DT_FLOAT;DT_FLOAT")], "dtype-spelling", 2),
        (
            "MatMulV2",
            [["32,4096;32,4096", "FLOAT;FLOAT", "ND;ND", "4096,4096", "FLOAT", "ND", 33, ""]],
            "transposed",
            2,
        ),
        ("RmsNorm", [row("4,64;64"), row("N/A")], "shape", 3),
        ("RmsNorm", [row("4,64;64", -3)], "duration", 2),
        ("RmsNorm", [row("4,64;64", "5,2")], "duration", 2),
        ("FusedInferAttentionScore", [row("4,8,128;1")], "attention", 2),
        ("FusedInferAttentionScore", [row(f"{t},8,128;1", t, context=99) for t in (16, 4)], "attention-padding", 2),
        ("hcom_allReduce_", [[1024, 2, "DT_BF16", 2, time, 0.1] for time in (9, 7)], "duplicate", 3),
        ("hcom_allReduce_", [[1024, 2, dtype, 2, 9, 0.1] for dtype in ("DT_BF16", "DT_INT8")], "two-dtypes", 3),
        ("hcom_allReduce_", [[1024, 16, "DT_BF16", 2, 9, 0.1]], "tier", 2),
    ],
)
def test_a_faulty_row_is_named(verify, kernel, content, check, line):
    assert verify(**{kernel: content}) == [(check, f"{kernel}.csv:{line}")]


def test_rows_that_only_look_as_if_they_padded_to_each_other_pass(verify):
    products = [row("4,512;8,512", 3), row("4,512;16,512", 4)]
    assert verify(MatMulV2=products, Add=[row("512;512", 3), row("16,512;16,512", 4)]) == []


def test_a_small_row_in_an_earlier_file_shadows_too(verify):
    faults = verify(MatMulV2=[row("2,512;1024,512", 3)], MatMulV3=[row("64,512;1024,512", 30)])
    assert faults == [("row-order", "MatMulV3.csv:2")]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "version https://git-lfs.github.com/spec/v1\nsize 9\n",
        ";".join(HEADER) + "\n",
        f"Times\n{','.join(HEADER)}\n",
    ],
    ids=["empty", "Git LFS pointer", "semicolons", "title"],
)
def test_a_file_that_the_simulator_cannot_read_is_named_and_the_others_are_still_checked(verify, text):
    assert verify(Add=text, RmsNorm=[row("4,64;64", -3)]) == [("file", "Add.csv"), ("duration", "RmsNorm.csv:2")]


def test_a_directory_that_is_no_database_is_wrong_usage(opledger, tmp_path):
    result = opledger("verify", tmp_path)
    assert result.status == 2
    assert "holds no op_mapping.yaml" in result.err
