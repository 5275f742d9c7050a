"""A typed value means what was typed, or is refused by name. What a user can multiply has a limit."""

import pytest
from made_up import A3
from their_database import collective, product, write_database

from opledger.documents.durations import seconds
from opledger.documents.strict_yaml import Document
from opledger.tasks.config import Configuration

STACK = "CPU_test/pytorch/torch2.13.0"
ADD = "operators: [{kernel: Add, inputs: 'fp32[T,64]; fp32[T,64]', sweep: {T: %s}}]"


def configuration(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    return Configuration.load(tmp_path / "config.yaml")


def numbers(first, last):
    return str(list(range(first, last + 1)))


def test_words_and_numbers_in_a_configuration_arrive_as_typed(tmp_path):
    words = ["no", "on", "True", "1.10", "010", "12:30", "0x1F", "1e3", "1_000", "2026-01-02", ".inf", "="]
    lines = "".join(f"      W{at}: {word}\n" for at, word in enumerate(words))
    text = (
        f"clusters:\n  1.10:\n    devices: [010]\n    prefix: [nice, -n, 05]\n    env:\n{lines}history: {{check: no}}"
    )
    (target,) = configuration(tmp_path, text).targets
    assert (target.name, list(target.cluster.env.values())) == ("1.10", words)
    assert (target.cluster.devices, target.cluster.prefix, target.history.check) == ([10], ["nice", "-n", "05"], False)


def test_no_other_file_has_numbers_in_base_8_or_60(tmp_path):
    (tmp_path / "any.yaml").write_text("{a: 010, b: 12:30, c: 0.10, d: 10, e: 0, version: 8.10}")
    document = Document.read(tmp_path / "any.yaml")
    assert list(document.data.values())[:5] == ["010", "12:30", 0.1, 10, 0]
    assert document.as_typed("version") == "8.10"


def test_a_fraction_may_be_a_percentage_and_a_limit_may_be_off(tmp_path):
    text = "measure: {precision: 2%, max_spread: 0.3, max_uncertainty: off, repeats: 3}\nhistory: {canary: 10 %}"
    config = configuration(tmp_path, text).config
    assert (config.measure.precision, config.measure.max_spread, config.history.canary) == (0.02, 0.3, 0.1)
    assert (config.measure.max_uncertainty > 100, config.measure.repeats) == (True, 3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("90", 90), (0.05, 0.05), ("1h30m", 5400), ("1 h 30 min", 5400), ("2 Days", 172800), ("30M", 1800)],
)
def test_a_length_of_time_is_read_in_its_usual_spellings(text, expected):
    assert seconds(text) == expected


@pytest.mark.parametrize("text", ["1 30m", "1 5", "1h30", "5ms", "6mo", "1,5h", "-1s", "0", "9" * 400, "١٢"])
def test_a_length_of_time_is_read_whole(text):
    with pytest.raises(ValueError, match="is not a length of time"):
        seconds(text)


LAUGHS = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))
REFUSED = [
    ("--config", "measure: {precision: 2}", "measure.precision: '2' is not a fraction from 0 to 1"),
    ("--config", "measure: {max_spread: 25}", "measure.max_spread: '25' is not a fraction"),
    ("--config", "validation: {tolerance: 150%}", "validation.tolerance: '150%' is not a fraction"),
    ("--config", "history: {min_change: .nan}", "history.min_change: '.nan' is not a fraction"),
    ("--config", "measure: {repeats: 2}", "measure.repeats: should be 1, 3, 5, 7 or 9"),
    ("--config", "keep: {captures: 6M}", "keep.captures: '6M' could mean months or minutes"),
    ("--config", "keep: {captures: 6m}", "keep.captures: '6m' could mean months or minutes"),
    ("--config", "keep: {captures: 14}", "keep.captures: 14 needs a unit"),
    ("--config", "history: {max_age: 1M}", "history.max_age: '1M' could mean months"),
    ("--config", "measure:\n\tcache: hot", "indented with a tab; use spaces (mine.yaml, line 2)"),
    ("--config", "clusters: {a: {env: {X: null}}}", "put it in quotes"),
    ("--config", "clusters: {a: {grid: [4096, 4096]}}", "clusters.a.grid: is too large; the limit is"),
    ("--config", LAUGHS, "its aliases expand too far; the limit is 1,000,000"),
    ("--config", "a: &a [*a]", "the alias *a names no anchor that has ended"),
    ("--config", "a: " + "[" * 70 + "]" * 70, "nested too deeply; the limit is 64"),
    ("--config", f"workloads: {{a: {{model: m, batch: {numbers(1, 300)}}}}}", "lists 300 sizes, and the limit is 256"),
    ("--config", f"workloads: {{a: {{model: m, tp: &n {numbers(1, 50)}, dp: *n}}}}", "2,500 layouts, and the limit"),
    ("--suite", ADD % "[on]", "YAML takes this word for true"),
    ("--suite", ADD % "010", "size '010' is neither"),
    ("--suite", ADD.replace("T,64", "T,T,T") % 999999999, "is too large; the limit is 32 axes"),
    ("--suite", f"collectives: [{{ranks: {numbers(2, 101)}, bytes: {numbers(1, 1000)}}}]", "makes 400,000 cases"),
    ("--suite", "collectives: [{ranks: 99999999999}]", "less than or equal to 1048576"),
    ("--suite", f"traces: [{{trace: t, tokens: &n {numbers(1, 50)}, contexts: *n}}]", "makes 2,500 traces"),
]


@pytest.mark.parametrize(("option", "text", "message"), REFUSED, ids=[message for *_, message in REFUSED])
def test_what_could_be_misread_or_is_past_a_limit_is_refused_by_name(opledger, tmp_path, option, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    result = opledger("plan", "--stack", STACK, option, "mine.yaml")
    assert (result.status, message in result.err) == (2, True), result.err


@pytest.mark.parametrize("size", ["1024*1024", "1,024KiB", "1,048,576", "1M", "1 MiB or so", "1.5", "1e6", "8Mbit"])
def test_a_size_is_read_whole(opledger, tmp_path, size):
    database = write_database(tmp_path, hcom_allReduce_=[collective(1, 5), collective(2**20, 90)])
    asked = ("query", "all_reduce", "--ranks", 16, "--database", database, "--bytes")
    assert opledger(*asked, "1 MiB").out.startswith("90.000 us, exact")
    assert f"--bytes {size}: write a size" in opledger(*asked, size).err


def test_a_near_miss_of_a_file_name_is_pointed_out(opledger, tmp_path):
    (tmp_path / "config.yml").touch()
    assert "did you mean config.yml?" in opledger("plan", "--config", "config.yaml").err
    database = write_database(tmp_path, MatMulV2=[product(8, 20)])
    opledger("import", database, "--stack", A3)
    rules = tmp_path / "opledger-store/rules"
    for name in (f"{A3}/overrides.yml", f"{A3}/Method.yaml", f"{A3}/notes.txt", "overrides.yaml"):
        (rules / name).touch()
    said = [f"{each['place']} {each['message']}" for each in opledger("publish", "--json").json["findings"]]
    assert [line.rpartition("/")[2] for line in said if "is not read" in line] == [
        "Method.yaml is not read; did you mean methods.yaml?",
        "overrides.yml is not read; did you mean overrides.yaml?",
        "version",
    ]
    (database / "op_mapping.yaml").rename(database / "op_mapping.yml")
    assert "op_mapping.yml is not read" in opledger("import", database, "--stack", A3).err


def test_text_from_a_file_reaches_the_terminal_as_text(opledger, tmp_path):
    rows = [product(8, 20, **{"Input Formats": "ND\x1b[2J;ND"})]
    for header in ({"device": "OTHER\x1b[2J\x9b\u202e"}, {"cann_version": "7.0\x1b]0;title\x07"}):
        result = opledger("import", write_database(tmp_path, header=header, MatMulV2=rows), "--stack", A3)
        said = result.out + result.err
        assert (r"\x1b" in said, said.replace("\n", "").isprintable()) == (True, True)
