import html
import json
import re
from datetime import datetime, timedelta

import made_up
import pytest
from made_up import A3, CPU, timed
from published import all_reduce, inputs, night, product

from opledger.core.finding import Finding
from opledger.storage import snapshots
from opledger.storage.location import store_at
from opledger.tasks.report import curves, write_report


class Written:
    def __init__(self, root, *findings):
        write_report(store_at(root), root / "report.html", findings)
        self.source = (root / "report.html").read_text(encoding="utf-8")
        data = re.findall(r'<script type="application/json">(.*?)</script>', self.source)
        self.charts = {chart["title"]: chart for chart in map(json.loads, data)}
        self.verdict = re.search("<h1>(.*)</h1>", self.source)[1]

    def section(self, name):
        found = re.search(rf'<section id="(stack-1-)?{name}">(.*?)</section>', self.source, re.DOTALL)
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", found[2])).split()) if found else ""


def failed(m, status="timeout", reason="no result after 60 s"):
    return timed(product(m, 1.0).case, 1.0, status=status, reason=reason)


def test_a_clean_run_is_all_clear_and_shows_its_curves(tmp_path):
    products = (product(m, m / 4, n=n) for m in (64, 128, 256) for n in (512, 2048))
    night(tmp_path, *products, all_reduce(10**6, 100.0), all_reduce(4 * 10**6, 200.0))
    page = Written(tmp_path)
    assert (page.verdict, page.section("attention")) == ("All clear", "")
    drawn = {each["name"]: (each["x"], each["y"], each["spread"]) for each in page.charts["MatMulV2"]["series"]}
    assert drawn == {inputs("x", n): ([64, 128, 256], [16, 32, 64], [1, 1, 1]) for n in (512, 2048)}
    assert page.charts["all_reduce: bus bandwidth"]["series"][0]["y"] == [10, 20]
    assert "8 rows in 2 tables" in page.section("coverage")
    assert str(tmp_path) not in page.source


def test_throughput_is_set_against_the_declared_peak(tmp_path):
    night(tmp_path, product(64, 10.0, flops=376 * 10**7, bytes_moved=44 * 10**5))
    page = Written(tmp_path)
    assert "MatMulV2 376 50.0% 440 25.0%" in page.section("throughput")
    assert page.charts["Roofline"]["series"][0]["y"] == [376]


def test_errors_come_first_with_those_that_no_run_holds(tmp_path):
    own = [
        Finding("noise", "warning", "a wide spread"),
        Finding("slow-device", "warning", "slower than its peers", "node1:npu3", "10 us", "14 us"),
        Finding("timeout", "error", "no result after 60 s"),
    ]
    night(tmp_path, product(64, 10.0), failed(128), findings=own)
    page = Written(tmp_path, Finding("cluster", "error", "the cluster was down"), own[2])
    assert page.verdict == "Needs attention: 2 errors"
    assert re.search("was down.*after 60 s.*node1:npu3.*10 us, saw 14 us.*wide spread", page.section("attention"))


def test_a_failure_stands_until_its_case_is_measured_again(tmp_path):
    night(tmp_path, product(64, 10.0), product(128, 20.0))
    broken = [failed(64), failed(128), failed(256, reason="no result after 90 s")]
    night(tmp_path, *broken, failed(32, "untimed", "no device"), findings=[Finding("timeout", "error", "late")])
    night(tmp_path, product(64, 10.0), failed(128, "deferred", "out of time"))
    page = Written(tmp_path)
    assert page.verdict == "Needs attention: 1 error"
    assert re.search("timeout MatMulV2 .* 1 of 2 with an earlier value no result after", page.section("failures"))
    assert [m for m in (32, 64, 128, 256) if inputs(m) in page.section("failures")] == [128, 256]
    night(tmp_path, product(128, 20.0), product(256, 40.0))
    assert Written(tmp_path).verdict == "All clear"


def test_changes_are_against_the_stacks_own_previous_version(tmp_path):
    night(tmp_path, product(64, 10.0), product(128, 20.0), stack=CPU)
    night(tmp_path, product(64, 20.0), product(128, 40.0), stack=CPU)
    night(tmp_path, product(64, 1.0))
    page = Written(tmp_path)
    assert "rows: 2 slower" in page.source
    assert page.charts["MatMulV2"]["series"][0]["old"] == [10, 20]
    assert page.charts["Latency against today's"]["series"][0]["y"] == [50, 100]


def test_a_retired_stacks_errors_leave_the_verdict_alone(tmp_path):
    old = night(tmp_path, product(64, 10.0), stack=CPU, findings=[Finding("values", "error", "wrong")])
    night(tmp_path, product(64, 1.0))
    assert Written(tmp_path).verdict == "Needs attention: 1 error"
    (tmp_path / "runs" / old).rename(tmp_path / "runs" / f"2020{old[4:]}")
    assert Written(tmp_path).verdict == "All clear"


def test_an_unfinished_run_and_a_rollback_need_attention(tmp_path):
    night(tmp_path, product(64, 10.0))
    night(tmp_path, product(64, 10.1), state="running")
    snapshots.roll_back(store_at(tmp_path))
    assert re.search("not in the current snapshot.*was killed", Written(tmp_path).section("attention"))


@pytest.mark.parametrize("measurements", [[], [failed(64)]])
def test_a_store_with_nothing_to_publish_still_gets_a_page(tmp_path, measurements):
    if measurements:
        night(tmp_path, *measurements)
    page = Written(tmp_path)
    assert page.verdict == f"Needs attention: {'2 errors' if measurements else '1 error'}"
    assert ("no result after 60 s" in page.section("failures")) == bool(measurements)


def test_a_sample_of_the_curves_says_so_and_opens_on_the_one_that_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "MAX_POINTS", 3)
    night(tmp_path, *(product(64 * m, 10.0, n=64 * n) for m in range(1, 10) for n in range(1, 9)))
    night(tmp_path, product(64, 20.0, n=192))
    chart = Written(tmp_path).charts["MatMulV2"]
    shown = chart["series"][chart["chosen"]]
    assert (chart["note"], shown["name"], shown["x"]) == (
        "An even sample: 24 of 72 rows.",
        inputs("x", 192),
        [64, 320, 576],
    )


def test_the_command_compares_with_a_chosen_stack(tmp_path, opledger):
    night(tmp_path / "store", product(64, 10.0), stack=CPU)
    night(tmp_path / "store", product(64, 5.0))
    result = opledger("report", "--store", "store", "--against", "CPU", "-o", "pages/a3.html", "--json")
    assert (result.status, result.json["ok"], result.json["report"]) == (0, True, str(tmp_path / "pages/a3.html"))
    assert [each["message"] for each in result.json["findings"] if each["check"] == "diff"] == [
        f"rows: 1 faster, against {CPU}"
    ]
    assert str(A3) in (tmp_path / "pages/a3.html").read_text(encoding="utf-8")


def test_the_command_refuses_an_empty_store_a_directory_and_a_damaged_run(tmp_path, opledger):
    assert "holds no measurements" in opledger("report").err
    run_id = night(tmp_path / "opledger-store", product(64, 10.0))
    assert "is a directory" in opledger("report", "-o", tmp_path).err
    (tmp_path / "opledger-store/runs" / run_id / "findings.json").write_text("[{")
    result = opledger("report")
    assert result.status == 2 and run_id in result.err and not (tmp_path / "report.html").exists()


def test_a_later_run_does_not_erase_the_nights_changes(tmp_path):
    night(tmp_path, product(64, 30.0), findings=[Finding("change", "warning", "three times as slow")])
    night(tmp_path, product(128, 20.0))
    assert "three times as slow" in Written(tmp_path).section("attention")


def test_a_stack_that_was_not_measured_lately_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(made_up, "new_run_id", lambda: f"{datetime.now() - timedelta(days=5):%Y%m%dT%H%M%S}000-abcdef")
        night(tmp_path, product(64, 10.0), stack=CPU)
    night(tmp_path, product(64, 10.0))
    assert re.search("Not measured lately.*CPU_test.*days ago", Written(tmp_path).section("attention"))
