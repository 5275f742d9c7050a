"""A mistake in a suite or a configuration gets the file, the key and the remedy."""

import pytest

STACK = "CPU_test/pytorch/torch2.13.0"
NORM = "operators:\n- kernel: RmsNorm\n  inputs: bf16[T,64]; bf16[64]\n  sweep: {T: [1, 16]}\n"


@pytest.fixture
def plan(opledger, tmp_path):
    def invoke(option, text):
        (tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return opledger("plan", "--stack", STACK, option, "mine.yaml", "--json")

    return invoke


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("--suite", "operater: []", "operater: unknown key; did you mean operators? (mine.yaml, line 1)"),
        (
            "--suite",
            NORM + "  kernel: Add",
            "operators[0].kernel: already set on line 2; remove one (mine.yaml, line 5)",
        ),
        ("--suite", NORM.replace("RmsNorm", "RmsNrom"), "there is no kernel RmsNrom; did you mean RmsNorm?"),
        ("--suite", NORM.replace("bf16[64]", "bf16[32]"), "gamma must have shape [64] (mine.yaml, line 2)"),
        ("--suite", NORM.replace("bf16[T", "bf17[T"), "'bf17' is not a dtype; choose from bf16"),
        ("--suite", NORM.replace("T,64", "4,64"), "`sweep` has T, which no input or attribute uses"),
        ("--suite", NORM.replace("[1, 16]", "[0]"), "size '0' is neither a positive whole number nor a name"),
        ("--suite", "collectives:\n- bytes: 1KB", "'1KB' is not a size; write it like 4096, 64KiB or 2MiB"),
        ("--suite", "collectives:\n- bytes: 3", "collectives[0].bytes: 3 bytes is not a whole number of bf16"),
        ("--suite", "", "lists nothing to measure"),
        ("--suite", "operators:\n\t- kernel: Add", "not valid YAML"),
        ("--suite", "a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("--suite", "# café".encode("latin-1"), "is not YAML text in UTF-8"),
        ("--config", "measure: {cache: warm}", "measure.cache: should be 'hot' or 'cold', but is 'warm'"),
        ("--config", "measure: {case_timeout: soon}", "'soon' is not a length of time; write it like 90s"),
        ("--config", "clusters:\n  a: {hosts: [-oProxyCommand=x]}", "is not a host name"),
        ("--config", "clusters:\n  a: {stack: ../../etc}", "may hold only letters, digits"),
        ("--config", "clusters:\n  a: {hosts: [n1, n1]}", "clusters.a.hosts: lists an entry twice"),
        ("--config", "clusters: {a: {}, b: {}}", "choose one: --cluster a"),
        (
            "--config",
            "clusters:\n  a3:\n    hosts: [n1, n2]\n    devices: [0, 1]\n    grid: [48, 8, 2]",
            "clusters.a3.grid: [48, 8, 2] has 768 devices, but a3 lists 2 hosts of 2 (mine.yaml, line 5)",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_explained(plan, option, text, message):
    result = plan(option, text)
    assert result.status == 2
    assert message in result.json["error"]


@pytest.mark.parametrize(
    "text",
    [
        NORM.replace("\n", "\r\n").encode("utf-8-sig"),
        NORM.encode("utf-16"),
        NORM.replace("RmsNorm", "rmsnorm").replace("bf16[T,64]", "torch.bfloat16 [T, 64]"),
        NORM.replace("bf16[T,64]; bf16[64]", "['BF16[T,64]', 'DT_BF16[64]']"),
    ],
    ids=["Notepad", "UTF-16", "other spellings", "inputs as a list"],
)
def test_a_suite_as_people_save_it_gives_the_same_cases(plan, text):
    clean = plan("--suite", NORM).json["cases"]
    assert [case["input_shapes"] for case in clean] == ["1,64;64", "16,64;64"]
    assert plan("--suite", text).json["cases"] == clean


def test_a_sweep_past_the_limit_is_refused_before_it_is_expanded(plan):
    sizes = list(range(1, 1001))
    text = f"operators:\n- kernel: SwiGlu\n  inputs: bf16[A,B,2*C]\n  sweep: {{A: {sizes}, B: {sizes}, C: {sizes}}}"
    assert "makes 1,000,000,000 cases, and the limit is 200,000" in plan("--suite", text).json["error"]


def test_a_group_wider_than_the_cluster_is_listed_and_not_planned(plan):
    result = plan("--suite", "collectives:\n- {ops: all_reduce, ranks: 8, bytes: 1KiB}").json
    assert result["cases"] == []
    assert [each["op"] for each in result["unsupported"]] == ["hcom_allReduce_"]
    assert "needs 8 ranks" in result["unsupported"][0]["reason"]
