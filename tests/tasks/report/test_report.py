import json
import re
import shlex
from dataclasses import replace

import pytest
from made_up import A3, CPU, timed
from pages import Nights, Written, id_of
from published import HEADER, all_reduce, foreign, foreign_product, inputs, night, product

from opledger.core.finding import Finding
from opledger.storage import snapshots
from opledger.tasks.nightly.setup import keep_findings
from opledger.tasks.publishing.publish import publish
from opledger.tasks.publishing.retract import undo
from opledger.tasks.report import curves
from opledger.tasks.report import page as page_module

DOWN = Finding("cluster", "error", "no host answers", "lab")


@pytest.fixture
def nights(tmp_path):
    return Nights(tmp_path / "opledger-store")


def failed(m, status="timeout", reason="no result after 60 s"):
    return timed(product(m, 1.0).case, 1.0, status=status, reason=reason)


def test_a_clean_run_is_all_clear_and_shows_its_curves_in_the_order_of_their_sizes(nights):
    products = (product(m, m / 4, n=n) for m in (64, 128, 256) for n in (2048, 512))
    nights.run(0, *products, all_reduce(10**6, 100.0), all_reduce(4 * 10**6, 200.0))
    page = nights.page()
    assert (page.verdict, page.text("attention")) == ("All clear", "What needs attention Nothing.")
    drawn = [(each["name"], each["x"], each["y"]) for each in page.chart("curve", "MatMulV2")["series"]]
    assert drawn == [(inputs("x", n), [64, 128, 256], [16, 32, 64]) for n in (512, 2048)]
    assert str(nights.root) not in page.source


def test_errors_come_first_with_those_that_no_run_holds(nights):
    own = [
        Finding("skipped", "warning", "too large"),
        Finding("slow-device", "warning", "slower than its peers", "node1:npu3", "10 us", "14 us"),
        Finding("timeout", "error", "no result after 60 s", str(failed(128).case)),
    ]
    nights.run(0, product(64, 10.0), failed(128), findings=own)
    page = nights.page(DOWN, own[2])
    assert page.verdict == "Needs attention: 2 errors"
    assert re.search("no host.*after 60 s.*node1:npu3.*10 µs, saw 14 µs.*too large", page.text("attention"))


def test_a_failure_stands_and_links_to_its_kernel_until_its_case_is_measured_again(nights):
    nights.run(0, product(64, 10.0), product(128, 20.0))
    nights.run(0, failed(64), failed(128), failed(256), failed(32, "untimed", "no device"))
    nights.run(0, product(64, 10.0), failed(128, "deferred", "out of time"))
    page = nights.page()
    assert page.verdict == "Needs attention: 2 errors"
    assert [row[0] for row in page.rows("error.timeout.")] == [
        f"MatMulV2 {inputs(128)} no result after 60 s; simulators still read its earlier time, 20 µs",
        f"MatMulV2 {inputs(256)} no result after 60 s",
    ]
    assert {link.get("href") for link in page.part("attention").iter("a")} == {f"#{A3}/kernel/MatMulV2"}
    nights.run(0, product(128, 20.0), product(256, 40.0))
    assert nights.page().verdict == "All clear"


def test_noise_stands_while_its_row_is_published_and_never_for_a_row_in_no_table(nights):
    in_no_table = all_reduce(1024, 9.0, dtype="fp32")
    wide = replace(in_no_table, statistics=replace(in_no_table.statistics, spread=0.9))
    said = [Finding("noise", "warning", "has a spread of 90%", str(wide.case), "at most 20%", "90%")]
    nights.run(1, product(64, 10.0, spread=0.5))
    nights.run(0, product(128, 20.0), all_reduce(1024, 9.0), wide, findings=said)
    assert re.findall(r"spread of (\d+)%", nights.page().text("attention")) == ["50"]
    nights.run(0, product(64, 10.0))
    assert nights.page().verdict == "All clear"


def test_a_nights_change_outlasts_a_later_run_and_goes_with_its_retraction(nights):
    nights.run(1, product(64, 10.0))
    slowed = product(64, 30.0, remark="changed")
    run_id = nights.run(0, slowed, findings=[Finding("change", "warning", "+200%", str(slowed.case))])
    nights.run(0, product(128, 20.0))
    page = nights.page()
    assert (page.verdict, page.rows("slower")[0][1], page.rows("warning.change.")) == (
        "No errors, 1 thing to look at",
        3,
        [],
    )
    nights.retract(0, run_id)
    assert nights.page().verdict == "All clear"
    undo(nights.store, run_id, "")
    publish(nights.store)
    page = nights.page()
    assert (page.rows("slower")[0][1], page.rows("events")[0][0]) == (3, f"retraction run {run_id} is put back")


def test_a_total_is_coloured_only_if_a_listed_change_explains_it(nights):
    nights.run(1, product(64, 10.0), product(128, 1000.0))
    nights.step("chat", [(product(64, 1.0), 1, 0.5), (product(128, 1.0), 1, 0.5)])
    nights.run(0, product(64, 5.0, remark="changed"), product(128, 1030.0))
    page = nights.page()
    cells = [page.tree.findall(f".//div[@data-key='{key}']//td")[at] for key, at in (("workloads", 2), ("kernels", 1))]
    assert [(cell.text, cell.get("class")) for cell in cells] == [("+2.5% slower", "n"), ("-28.2% faster ", "n faster")]


def test_an_effect_on_a_partly_measured_step_says_so(nights):
    nights.run(1, product(64, 10.0))
    nights.step("chat", [(product(64, 1.0), 1, 0.1)], {"aten.sort.default": 0.9})
    nights.run(0, product(64, 50.0, remark="changed"))
    page = nights.page()
    assert "adds 400% to a step (the 10.0% of it that is measured)." in page.source
    assert page.rows("slower")[0][0].endswith("chat: decode (the 10.0% of it that is measured)")


def test_a_confirmed_change_that_no_table_takes_is_still_told(nights):
    nights.run(0, product(64, 30.0), findings=[Finding("change", "warning", "three times as slow", "Add bf16[8]")])
    nights.run(0, product(128, 20.0))
    assert "three times as slow" in nights.page().text("attention")


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_another_clusters_time_neither_inverts_nor_hides_a_slowdown(nights, order):
    for name in order:
        nights.run(1, product(64, {"a": 10.0, "b": 40.0}[name]), cluster=name)
    slowed = product(64, 20.0, remark="changed")
    said = [Finding("change", "warning", "+100% slower", str(slowed.case))]
    run_id = nights.run(0, slowed, cluster="a", findings=said)
    assert nights.page().rows("faster") == []
    nights.run(0, product(64, 10.0), cluster="b", torch="2.8.0")
    attention = nights.page().text("attention")
    assert (attention.count("+100% slower"), "2.9.0 → 2.8.0, from the cluster a to b" in attention) == (1, True)
    nights.retract(0, run_id)
    assert "+100% slower" not in nights.page().text("attention")


def test_an_upgrades_slowdown_is_ranked_and_its_history_begins_on_the_stack_before(nights):
    nights.run(1, product(64, 10.0))
    nights.run(0, product(64, 30.0), stack=replace(A3, version="vllm0.15.0_torch2.9.0_cann9.0"))
    page = nights.page()
    assert re.search(
        "software: stack .*cann8.5 → .*cann9.0.*new stack .*cann9.0 \\+200% slower", page.text("attention")
    )
    assert page.chart("case")["series"][0]["y"] == [10, 30]


def test_an_earlier_nights_errors_leave_the_verdict_alone_and_an_overdue_stack_is_named(nights):
    nights.run(5, product(64, 10.0), stack=CPU, findings=[Finding("values", "error", "wrong")])
    assert nights.page().verdict == "Needs attention: 1 error"
    nights.run(0, product(64, 1.0))
    page = nights.page()
    assert page.verdict == "No errors, 1 thing to look at"
    assert re.search("Not measured lately.*CPU_test.*5 days ago", page.text("attention"))
    assert [row[:2] for row in page.rows("stacks")] == [[str(A3), 1], [str(CPU), 1]]


def test_an_unfinished_run_and_a_rollback_need_attention(nights):
    night(nights.root, product(64, 10.0))
    night(nights.root, product(64, 10.1), state="running")
    snapshots.roll_back(nights.store)
    page = nights.page()
    assert re.search("rollback.*not in the current snapshot.*was killed", page.text("attention"))
    assert (page.tiles["published"], page.tiles["in no table"]) == (0, 1)


def test_under_a_rollback_nothing_of_the_ledger_is_called_what_simulators_read(nights):
    nights.run(2, product(64, 10.0))
    nights.step("chat", [(product(64, 1.0), 1, 1.0)])
    nights.run(1, product(64, 50.0))
    snapshots.roll_back(nights.store)
    nights.run(0, failed(64), findings=publish(nights.store).about(A3))
    page = nights.page()
    assert "50 µs not published" in page.text("workloads")
    assert page.rows("unsettled")[0][2] == "see the snapshot"
    assert "opledger publish" not in page.text("attention")
    assert page.text("attention").count("holds") == 1


@pytest.mark.parametrize("measurements", [[], [failed(64)]])
def test_a_store_with_nothing_to_publish_still_gets_a_page(nights, measurements):
    if measurements:
        nights.run(0, *measurements)
    page = nights.page()
    assert page.verdict == f"Needs attention: {'2 errors' if measurements else '1 error'}"
    assert ("no result after 60 s" in page.text("attention")) == bool(measurements)


def test_a_failed_cluster_shows_with_its_stack_until_it_next_finishes_a_run(nights):
    nights.run(1, product(64, 10.0))
    nights.step("chat", [(product(64, 1.0), 1, 1.0)])
    for _ in range(2):
        keep_findings(str(nights.root), [DOWN, Finding("night", "error", "Publishing failed")])
    assert nights.page().verdict == "Needs attention: 2 errors"
    assert nights.page(DOWN).verdict == "Needs attention: 1 error"
    nights.run(0, product(64, 10.0), stack=CPU, cluster="other")
    page = nights.page()
    assert page.verdict == "Needs attention: 1 error"
    for part in ("workloads", "stacks", str(A3), f"{A3}/kernel/MatMulV2", "decode"):
        assert "cluster failed: lab" in page.text(part)
    assert "cluster failed" not in page.text(str(CPU))
    nights.run(0, product(64, 10.0))
    assert nights.page().verdict == "All clear"


def test_one_stacks_run_does_not_mend_the_clusters_other_stack(nights):
    for stack in (A3, CPU):
        nights.run(1, product(64, 10.0), stack=stack)
    keep_findings(str(nights.root), [replace(DOWN, place=f"lab ({A3})")])
    nights.run(0, product(64, 10.0), stack=CPU)
    assert "cluster failed: lab" in nights.page().text(str(A3))


def test_a_cluster_that_never_measured_is_reported_and_a_damaged_or_retired_night_is_not(nights, opledger):
    nights.root.mkdir()
    keep_findings(str(nights.root), [DOWN])
    (nights.store.nights / f"{id_of(1)}.json").write_text("[{")
    assert [each["check"] for each in opledger("report", "--json").json["findings"]] == ["cluster", "unpublished"]
    max(nights.store.nights.iterdir()).rename(nights.store.nights / f"{id_of(40)}.json")
    nights.run(0, product(64, 10.0), cluster="other")
    assert nights.page().verdict == "All clear"


def test_a_sample_of_the_curves_says_so_and_a_change_links_to_its_curve(nights, monkeypatch):
    monkeypatch.setattr(curves, "MAX_POINTS", 3)
    nights.run(1, *(product(64 * m, 10.0, n=64 * n) for m in range(1, 10) for n in range(1, 9)))
    nights.run(0, product(64, 20.0, n=192, remark="changed"))
    page = nights.page()
    chart = page.chart("curve")
    shown = chart["series"][chart["chosen"]]
    assert (chart["note"], shown["name"]) == ("An even sample: 24 of 72 rows.", inputs("x", 192))
    assert page.part("attention").find(".//tr[@data-change]//a").get("href").endswith("MatMulV2?curve=2")


def test_a_chosen_comparison_is_ranked_explained_and_continued_by_its_own_command(nights, opledger, monkeypatch):
    monkeypatch.setattr(page_module, "_MOST_ROWS", 2)
    older = replace(A3, version="vllm0.13.0_torch2.8.0_cann8.3")
    nights.run(1, *(product(64 * m, 10.0) for m in range(1, 6)), stack=older, cluster="other")
    nights.run(0, *(product(64 * m, us) for m, us in enumerate((12.0, 1.0, 30.0, 20.0), 1)))
    nights.step("chat", [(product(64, 1.0), 3, 1.0)])
    result = opledger("report", "--against", "cann8.3", "-o", "pages/a3.html", "--json")
    page = Written(nights.root.parent / "pages/a3.html")
    assert (result.status, result.json["ok"], result.json["report"]) == (0, True, str(page.path))
    said = {each["check"]: each["message"] for each in result.json["findings"]}
    assert said["diff"] == f"rows: 3 slower, 1 faster, 1 lost, against {older}"
    assert re.fullmatch(r"entries changed: \d+ because of opledger's built-in rules", said["mapping"])
    assert [row[1] for name in ("slower", "faster") for row in page.rows(f"compared-{name}")] == [1.2, 3, 0.1]
    assert (page.rows("compared-steps"), page.rows("lost")) == (
        [["chat decode", 1.2, 30, 36]],
        [[f"MatMulV2 {inputs(320)}"]],
    )
    command = shlex.split(page.part("/comparison").find(".//p[@class='note rest']/code").text)
    [diff] = opledger(*command[1:]).json["diffs"]
    assert (diff["slower"], diff["faster"]) == (3, 1)


def test_a_trace_is_a_workload_that_adopted_rows_answer_too(nights, opledger, tmp_path):
    rows = [HEADER, foreign_product(64, 100), foreign_product(128, 200)]
    assert opledger("import", foreign(tmp_path / "theirs", MatMulV2=rows), "--stack", A3).status == 0
    assert opledger("publish").status == 0
    tensor = "tensor(..., device='meta', size=({}, {}), dtype=torch.bfloat16)".format
    calls = [
        {"Inputs": f"({tensor(m, 1024)}, {tensor(1024, 512)}) kwargs: {{}}", "Output": tensor(m, 512)}
        for m in (64, 64, 96, 4096)
    ]
    events = [{"ph": "X", "name": "aten.mm.default", "dur": 1, "args": args} for args in calls]
    (tmp_path / "decode.json").write_text(json.dumps({"traceEvents": events}))
    assert opledger("report", "--trace", "decode.json").status == 0
    page = Written(tmp_path / "report.html")
    assert page.rows("workloads")[0][1:4] == [350, "no new time", 0.75]
    assert page.rows("missing") == [[f"MatMulV2 {inputs(4096)}", 0.25]]
    assert "opledger run --trace decode.json --resume" in page.text("step")


def test_the_exit_status_follows_the_verdict_only_when_asked(nights, opledger):
    def statuses():
        return [opledger("report", *option).status for option in ((), ("--fail-on", "error"), ("--fail-on", "warning"))]

    nights.run(1, product(64, 10.0))
    assert statuses() == [0, 0, 0]
    nights.run(0, product(64, 30.0, remark="changed"))
    assert statuses() == [0, 0, 1]
    nights.run(0, failed(64))
    assert (statuses(), opledger("report", "--fail-on", "note").status) == ([0, 1, 1], 2)


def test_the_command_refuses_an_empty_store_a_directory_and_a_damaged_run(nights, tmp_path, opledger):
    assert "holds no measurements" in opledger("report").err
    run_id = nights.run(0, product(64, 10.0))
    assert "is a directory" in opledger("report", "-o", tmp_path).err
    (nights.store.runs / run_id / "findings.json").write_text("[{")
    result = opledger("report")
    assert result.status == 2 and run_id in result.err and not (tmp_path / "report.html").exists()
