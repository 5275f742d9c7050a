"""Every figure of a page, computed again from the ledger with pandas alone."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from made_up import A3, case, timed
from pages import Nights, Written, text_of
from published import all_reduce, inputs, product

from opledger.core.statistics import Statistics
from opledger.storage.workloads import validations
from opledger.tasks.publishing.publish import publish

# The declared peak of an A3's die: TOP/s, and the memory's GB/s.
PEAK = (752, 1760)
LAUNCHES = {"MatMulV2 64": 4, "MatMulV2 128": 1.5, "RmsNorm 16": 8, "RmsNorm 64": 2, "hcom_allReduce_ 1024": 3}


def norm(tokens, microseconds, spread=0.02, width=1024, **fields):
    statistics = Statistics(20, microseconds, microseconds, spread=spread)
    normed = case("RmsNorm", f"bf16[{tokens},{width}]; bf16[{width}]")
    return timed(normed, microseconds, statistics=statistics, bytes_moved=4096 * tokens, device_seconds=40, **fields)


def matmul(m, microseconds, **fields):
    return product(m, microseconds, flops=2**20 * m, bytes_moved=2**20 + 3072 * m, device_seconds=25, **fields)


class Ledger:
    """The rows of a ledger, in which a case goes by its kernel and its first size, as in LAUNCHES."""

    def __init__(self, root, retraction, retracted):
        rows = pd.read_parquet(root / "measurements").sort_values("sequence", kind="stable")
        rows["size"] = rows["message_bytes"].fillna(rows["input_shapes"].str.extract(r"(\d+)")[0].astype(int))
        rows["name"] = rows["kernel_type"] + " " + rows["size"].astype(int).astype(str)
        rows.loc[rows["input_dtypes"] == "FLOAT", "name"] += " in fp32"
        self.rows, self.ids = rows, sorted({*rows["run_id"], retraction})
        good = rows[rows["status"] == "ok"]

        def published(moment):
            own = good[(good["run_id"] <= moment) & ((good["run_id"] != retracted) | (moment < retraction))]
            return own.drop_duplicates("name", keep="last").set_index("name")

        self.today = published(self.ids[-1])
        self.times = pd.DataFrame([published(moment)["median_us"] for moment in self.ids], range(len(self.ids)))
        self.in_tables = self.today[~self.today.index.str.endswith("fp32")]
        self.tonight = rows[rows["run_id"] == self.ids[-1]].set_index("name")
        self.stale = set(self.tonight.index[self.tonight["status"] != "ok"])
        self.steps = sum(launches * self.times[name].bfill() for name, launches in LAUNCHES.items())

    def typical(self, kernel):
        times = self.times.bfill()[[name for name in self.of(kernel, self.today).index if name not in self.stale]]
        return np.exp(np.log(times / times.iloc[0]).mean(axis=1))

    def of(self, kernel, rows=None):
        rows = self.in_tables if rows is None else rows
        return rows[rows["kernel_type"] == kernel].sort_values("size")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    nights = Nights(tmp_path_factory.mktemp("figures"))
    collectives = (all_reduce(1024, 20.0), all_reduce(4096, 31.0), all_reduce(1024, 22.0, dtype="fp32"))
    nights.run(6, matmul(64, 10.0), matmul(128, 19.0), matmul(256, 141.0), norm(16, 5.0), norm(32, 7.0), *collectives)
    nights.run(5, matmul(64, 10.3), norm(64, 12.0, spread=0.38))
    bad = nights.run(4, matmul(128, 60.0, remark="changed"), norm(16, 5.1))
    retraction = nights.retract(3, bad)
    nights.run(2, norm(32, 9.0, remark="accepted"), kind="accept")
    nights.run(
        0,
        *(matmul(64, 50.0, remark="changed"), matmul(128, 97.0, remark="changed")),
        replace(matmul(256, 1.0), status="timeout", reason="no result", statistics=None),
        *(norm(16, 2.5, remark="changed"), norm(32, 30.0, status="suspect", reason="held back")),
        *(all_reduce(1024, 20.4), all_reduce(1024, 23.0, dtype="fp32"), norm(7, 3.0, spread=1.05, width=4096)),
        torch="2.10.0",
    )
    cases = (matmul(64, 1), matmul(128, 1), norm(16, 1), norm(64, 1), all_reduce(1024, 1))
    calls = zip(cases, LAUNCHES.values(), (0.3, 0.2, 0.1, 0.05, 0.15), strict=True)
    nights.step("chat", [*calls, (matmul(512, 1), 1, 0.12)], {"aten.sort.default": 0.08})
    point = {"phase": "decode", "batch": 1, "context": 8, "tp": 1, "predicted_us": 520, "real_us": 500, "ratio": 1.04}
    result = {"engine": "vllm", "launch": "eager", "tolerance": 0.1, "mean_error": 0.04, "worst_error": 0.04}
    validations.record(nights.store, A3, {"chat": result | {"points": [point | {"spread": 0.01}]}}, [])
    page = nights.page()
    publish(nights.store)
    return page, nights.page(), Ledger(nights.root, retraction, bad)


@pytest.fixture
def page(written) -> Written:
    """The page of the last night, before the validation was published."""
    return written[0]


@pytest.fixture
def ledger(written) -> Ledger:
    return written[2]


def close(values, digits=6):
    return [each if isinstance(each, str) else pytest.approx(each, rel=10.0 ** (1 - digits)) for each in values]


def test_the_totals_add_up_and_call_only_the_tables_rows_published(page, ledger):
    good = ledger.tonight[ledger.tonight["status"] == "ok"].index
    assert page.tiles == {
        "published": good.isin(ledger.in_tables.index).sum(),
        "in no table": (~good.isin(ledger.in_tables.index)).sum(),
        "held back": (ledger.tonight["status"] == "suspect").sum(),
        "failed": (ledger.tonight["status"] == "timeout").sum(),
    }
    assert page.text("night").startswith(f"{len(ledger.tonight)} cases in the latest night's 1 run")
    assert sum(page.tiles.values()) == len(ledger.tonight)
    assert f"read {len(ledger.in_tables)} rows" in page.text("published")


def test_a_workloads_step_its_change_its_parts_and_its_history(page, ledger):
    before, after = ledger.steps.iloc[-2:]
    assert page.rows("workloads") == [close(["chat decode", after, after / before, 0.8, "not validated"])]
    assert page.rows("figures") == [close([after, after / before, 0.8, "not validated"])]
    parts = (pd.Series(LAUNCHES) * ledger.today["median_us"]).groupby(ledger.today["kernel_type"]).sum()
    assert page.rows("parts") == [close([name, us, us / after]) for name, us in parts.nlargest(3).items()]
    assert page.rows("missing") == [close([f"MatMulV2 {inputs(512)}", 0.12])]
    assert page.rows("unanswered") == [close(["aten.sort.default", 0.08])]
    assert "its measured part" in page.text("workloads")
    assert "20.0% of it has no time" in page.text("attention")
    for within in ("/history", "decode"):
        [series] = page.chart("step", within)["series"]
        assert series["y"] == close(ledger.steps[series["x"]], 4)
        assert set(series["x"]) >= set(np.flatnonzero(ledger.steps.diff()))


def test_a_workloads_error_is_that_of_its_validation(written):
    assert written[1].rows("workloads")[0][-1] == 0.04
    assert written[1].rows("engine-1") == [close(["decode, batch 1, context 8, TP 1", 520 / 500 - 1, 520, 500, 0.01])]


@pytest.mark.parametrize("table", ["", "compared-"])
def test_changes_and_their_effects(page, ledger, table):
    changed = ledger.tonight.index[ledger.tonight["remark"] == "changed"]
    before, after = (ledger.times[changed].iloc[at] for at in (-2, -1))
    effect = (after - before) * pd.Series(LAUNCHES)[changed] / ledger.steps.iloc[-2]
    figures = pd.concat([after / before, effect, before, after, (after - before).abs()], axis=1)
    figures = figures.loc[effect.abs().sort_values(ascending=False).index]
    for name, own in (("slower", figures[figures[0] > 1]), ("faster", figures[figures[0] < 1])):
        rows = page.rows(table + name)
        assert [row[1:] for row in rows] == [close(row) for row in own.to_numpy()]
        assert [" ".join(re.match(r"(\w+) bf16\[(\d+)", row[0]).groups()) for row in rows] == list(own.index)
    worst = figures.iloc[0]
    lead = f"A case of MatMulV2 is {worst[0] - 1:.0%} slower , which adds {worst[1]:.1%} to a step"
    lead += " (the 80.0% of it that is measured)."
    assert text_of(page.tree.find(".//p[@class='lead']")) == f"{lead} 2 cases are slower in all."


def test_the_comparisons_counts(page, ledger):
    ratios = (ledger.times.iloc[-1] / ledger.times.iloc[-2])[ledger.in_tables.index]
    counts = ratios.count(), (ratios > 1.06).sum(), (ratios < 1 / 1.06).sum(), ratios.isna().sum(), 0
    summary = text_of(page.part("/comparison").find("p"))
    assert tuple(map(int, re.findall(r"\d+", summary))) == counts


def test_each_kernels_line(page, ledger):
    expected = []
    for kernel in ("hcom_allReduce_", "MatMulV2", "RmsNorm"):
        rows, fresh = ledger.of(kernel), ledger.of(kernel, ledger.tonight[ledger.tonight["status"] == "ok"]).index
        ratios = (ledger.times.iloc[-1] / ledger.times.iloc[-2])[fresh].dropna()
        typical, oldest = np.exp(np.log(ratios).mean()), f"{rows['measured_at'].min():%Y-%m-%d}"
        expected.append(close([typical, ledger.typical(kernel).iloc[-1], len(rows), rows["spread"].median(), oldest]))
        assert re.search(rf"{kernel}((?!over).)* over {len(ratios)} case", page.text("/kernels"))
    assert [row[1:] for row in page.rows("kernels")] == expected
    names = ["hcom_allReduce_", "MatMulV2 1 timeout 1 stale", "RmsNorm 1 suspect 1 stale"]
    assert [row[0] for row in page.rows("kernels")] == names


def test_the_history_of_kernels_and_of_their_cases(page, ledger):
    overview = page.chart("typical", "/history")["series"]
    assert [series["name"] for series in overview] == ["MatMulV2", "RmsNorm", "hcom_allReduce_"]
    for series in overview:
        kernel = series["name"]
        assert series["y"] == close(ledger.typical(kernel)[series["x"]], 4)
        assert page.chart("typical", f"kernel/{kernel}")["series"] == [series]
        # Each line, with its value held from one point to the next, is the column of one case.
        drawn = (pd.Series(each["y"], each["x"]) for each in page.chart("case", f"kernel/{kernel}")["series"])
        held = sorted(each.reindex(ledger.times.index).ffill().fillna(0).tolist() for each in drawn)
        assert held == sorted(ledger.times[ledger.of(kernel, ledger.today).index].fillna(0).T.to_numpy().tolist())


def test_events_are_listed_and_marked_at_their_runs(page, ledger):
    entries, times = json.loads(page.part("/timeline").text), ledger.times
    assert [entry["id"] for entry in entries] == ledger.ids
    assert [entry["date"] for entry in entries] == [f"{pd.Timestamp(id[:15]):%Y-%m-%d %H:%M}" for id in ledger.ids]
    assert [page.chart("step")["marked"], page.chart("case", "RmsNorm")["marked"]] == [[3, 5], [3, 4, 5]]

    def change(name, at):
        return f"{times[name][at] / times[name][at - 1] - 1:+.{0 if name.startswith('Mat') else 1}%}"

    assert [(row[0], ledger.ids.index(row[2])) for row in page.rows("events")] == [
        ("software torch 2.9.0 → 2.10.0", 5),
        (f"slower MatMulV2 {inputs(128)}: {change('MatMulV2 128', 5)} slower, and 1 other case", 5),
        (f"faster RmsNorm bf16[16,1024]; bf16[1024]: {change('RmsNorm 16', 5)} faster", 5),
        (f"accepted RmsNorm bf16[32,1024]; bf16[1024]: {change('RmsNorm 32', 4)} slower", 4),
        (f"retraction run {ledger.ids[2]} is taken back: a noisy neighbour", 3),
        (f"slower MatMulV2 {inputs(128)}: {change('MatMulV2 128', 2)} slower", 2),
    ]


def test_curves_with_their_stale_and_lone_rows(page, ledger):
    for kernel in ("hcom_allReduce_", "MatMulV2", "RmsNorm"):
        rows, [series] = ledger.of(kernel).query("size != 7"), page.chart("curve", f"kernel/{kernel}")["series"]
        assert (series["x"], series["y"]) == (rows["size"].tolist(), rows["median_us"].tolist())
        assert (series["spread"], series["old"]) == (
            close(100 * rows["spread"]),
            close(ledger.times.iloc[-2][rows.index]),
        )
        assert series.get("stale", []) == np.flatnonzero(rows.index.isin(ledger.stale)).tolist()
        stale = rows["median_us"][rows.index.isin(ledger.stale)].tolist()
        assert [row[2] for row in page.rows("unsettled", f"kernel/{kernel}")] == stale
        assert f"{len(ledger.of(kernel))} published rows" in page.text(f"kernel/{kernel}")
    assert page.chart("bandwidth")["series"][0]["y"] == close(ledger.of("hcom_allReduce_")["bus_bandwidth_gb_s"], 4)
    assert page.rows("lone")[0][1:] == ledger.today.loc["RmsNorm 7", ["median_us", "spread"]].tolist()


def test_findings_give_the_earlier_time_and_the_widest_spreads_first(page, ledger):
    attention = page.text("attention")
    assert f"simulators still read its earlier time, {ledger.today['median_us']['MatMulV2 256']:g} µs" in attention
    wide = ledger.in_tables["spread"].loc[lambda spread: spread > 0.2].sort_values(ascending=False)
    assert re.findall(r"with a spread of (\d+%)", attention) == [f"{spread:.0%}" for spread in wide] == ["105%", "38%"]


def test_both_rates_of_a_kernel_are_those_of_one_row(page, ledger):
    rows = ledger.in_tables.assign(
        ops=lambda rows: rows["flops"] / rows["median_us"] / 1e6,
        moved=lambda rows: rows["bytes_moved"] / rows["median_us"] / 1e3,
    )
    products, norms = ledger.of("MatMulV2", rows), ledger.of("RmsNorm", rows)
    best = products.loc[products["ops"].idxmax()]
    assert best["moved"] != products["moved"].max()
    assert [row[1:] for row in page.rows("throughput")] == [
        close([best["ops"], best["moved"]]),
        close(["", norms["moved"].max()]),
        close(["", rows["bus_bandwidth_gb_s"].max()]),
    ]
    assert page.rows("throughput")[0][0] == f"MatMulV2 {inputs(int(best['size']))}"
    for rate, peak in zip((best["ops"], best["moved"]), PEAK, strict=True):
        assert f"{rate / peak:.1%} of peak" in page.text("/throughput")
    dots = page.chart("roofline")["series"][0]
    assert (dots["name"], dots["labels"]) == ("MatMulV2", [inputs(int(size)) for size in products["size"]])
    assert (dots["x"], dots["y"]) == (close(products["flops"] / products["bytes_moved"], 4), close(products["ops"], 4))


def test_each_runs_device_time_and_cases(page, ledger):
    expected = [
        [
            rows["device_seconds"].sum(),
            " ".join(f"{count} {name}" for name, count in rows["status"].value_counts().items()),
        ]
        for _, rows in ledger.rows.groupby("run_id")
    ]
    assert [row[2:] for row in page.rows("runs") if "validation" not in row[0]] == expected[::-1]


def test_no_table_or_chart_escapes_these_tests_and_each_cell_reads_as_its_figure(written):
    checked = """workloads figures parts missing unanswered engine-1 slower faster compared-slower compared-faster
    kernels events unsettled lone throughput runs step typical case curve bandwidth roofline"""
    units = {"µs": 1, "ms": 1e3, "s": 1e6, "%": 0.01, "": 1}
    for page in written[:2]:
        keys = {each.get("data-key") for each in page.tree.iterfind(".//*[@data-key]")}
        assert {key for key in keys if not key.startswith(("error.", "warning.", "info."))} <= set(checked.split())
        for cell in page.tree.iterfind(".//td[@data-value]"):
            text, value = text_of(cell).replace("unchanged", "0% slower"), float(cell.get("data-value"))
            if re.fullmatch(r"\d+:\d\d:\d\d", text):
                assert pd.Timedelta(text).total_seconds() == value
                continue
            figure, unit, word = re.match(r"([-+\d,.]+) ?(µs|ms|s\b|%|) ?(slower|faster|)", text).groups()
            shown = float(figure.replace(",", "")) * units[unit] + bool(word)
            assert shown == pytest.approx(value, rel=0.005, abs=0.0005), text
            assert word != ("faster" if value > 1 else "slower") or value == pytest.approx(1, abs=0.0005)
