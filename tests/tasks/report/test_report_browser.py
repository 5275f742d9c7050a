import json
import shutil
from dataclasses import replace
from itertools import pairwise

import pytest
from made_up import A3, timed
from pages import Nights
from published import all_reduce, inputs, product

from opledger.core.case import Case
from opledger.core.finding import Finding
from opledger.core.tensors import parse_specs
from opledger.tasks.nightly.setup import keep_findings

pytestmark = pytest.mark.services
webdriver = pytest.importorskip("selenium.webdriver")
Keys = webdriver.Keys

MARKUP = "</script><img src=x onerror=document.title='run'>{0}\"&amp;?#"
PHONE, LAPTOP = (390, 720), (1280, 800)
PRODUCTS = f"{A3}/kernel/MatMulV2"


class Reader:
    """A person at a browser."""

    def __init__(self, browser):
        self.browser, self.script, self.command = browser, browser.execute_script, browser.execute_cdp_cmd

    def open(self, page, view="", screen=LAPTOP, theme="light"):
        self.browser.get("about:blank")
        self.browser.get_log("performance")
        self.resize(screen)
        self.command("Emulation.setTouchEmulationEnabled", {"enabled": screen == PHONE})
        self.command("Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": theme}]})
        self.browser.get(page.path.as_uri() + (view and f"#{view}"))
        self.settle()

    def resize(self, screen):
        sizes = {"width": screen[0], "height": screen[1], "deviceScaleFactor": 1, "mobile": screen != LAPTOP}
        self.command("Emulation.setDeviceMetricsOverride", sizes)
        self.settle()

    def settle(self):
        self.browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def all(self, selector):
        """The elements that are shown without any further click."""
        return self.script(
            "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())", selector
        )

    def one(self, selector):
        return self.all(selector)[0]

    def texts(self, selector):
        return [
            " ".join(text.split())
            for text in self.script("return arguments[0].map(e => e.innerText ?? e.textContent)", self.all(selector))
        ]

    def boxes(self, selector):
        return self.script("return arguments[0].map(e => e.getBoundingClientRect().toJSON())", self.all(selector))

    def tap(self, element):
        centred = "arguments[0].scrollIntoView({block: 'center'}); return arguments[0].getClientRects()[0].toJSON()"
        box = self.script(centred, element)
        finger = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind, points in (("touchStart", [finger]), ("touchEnd", [])):
            self.command("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        self.settle()

    def press(self, *keys):
        webdriver.ActionChains(self.browser, duration=0).send_keys(*keys).perform()
        self.settle()

    def tab_to(self, selector):
        for _ in range(200):
            self.press(Keys.TAB)
            if self.script("return document.activeElement.matches(arguments[0])", selector):
                return
        raise AssertionError(f"the Tab key does not reach {selector}")


@pytest.fixture
def reader(browser):
    """Whatever a test does, the console must stay empty."""
    yield Reader(browser)
    assert browser.get_log("browser") == []


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Twelve nights. In the last, 30 cases are slower, one is faster and one fails, after an upgrade of torch."""
    nights = Nights(tmp_path_factory.mktemp("browser"))
    rows = [
        product(64 * m, m * n, n=64 * n, flops=10**6 * n, bytes_moved=10**4 * m)
        for m in range(1, 10)
        for n in range(1, 9)
    ]
    dense = [all_reduce(1024 * size, 20.0 + size) for size in range(100, 200)]
    nights.run(11, *rows, *dense, all_reduce(3072, 9.0, tier=1), all_reduce(3 * 2**20, 90.0, tier=1))
    for days_ago in range(10, 0, -1):
        nights.run(days_ago, product(64, 1 + days_ago / 1000, n=64))
    slower = [
        product(64 * m, m * n * (1 + m / n), n=64 * n, remark="changed") for m in range(1, 7) for n in range(1, 6)
    ]
    broken = timed(product(576, 1.0, n=64).case, 1.0, status="error", reason="no such kernel")
    nights.run(0, *slower, product(64, 4.0, n=512, remark="changed"), broken, torch="2.10.0")
    nights.step("chat", [(product(64, 1, n=64), 10, 0.6), (product(128, 1, n=320), 1, 0.3), (product(1, 1), 1, 0.1)])
    return nights.page()


def contrast(*colours):
    def luminance(colour):
        parts = (float(part) / 255 for part in colour[colour.index("(") + 1 : -1].split(",")[:3])
        linear = (part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts)
        return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


def test_the_page_asks_for_nothing(reader, page):
    reader.open(page)
    events = (json.loads(entry["message"])["message"] for entry in reader.browser.get_log("performance"))
    asked = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert asked - {"data:,"} == {page.path.as_uri()}


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("screen", [PHONE, LAPTOP])
def test_every_view_fits_the_screen_and_can_be_read(reader, page, screen, theme):
    for view in (each.get("id") for each in page.tree.iter("article")):
        reader.open(page, view, screen, theme)
        assert reader.script("return document.documentElement.scrollWidth") <= screen[0]
        assert all(box["left"] >= 0 and box["right"] <= screen[0] for box in reader.boxes("td, th, svg text"))
        assert len(reader.all(".chart svg")) == len(reader.all(".chart")) > 0
        assert not any("NaN" in svg.get_attribute("outerHTML") for svg in reader.all("svg"))
        for key in (chart.get_attribute("data-key") for chart in reader.all(".chart")):
            labels, heights = (reader.boxes(f".chart[data-key={key}] text.{axis}") for axis in "xy")
            assert len(labels) > 1 and len(heights) > 1
            assert all(left["right"] < right["left"] for left, right in pairwise(labels))
        card = reader.one(".chart").value_of_css_property("background-color")
        assert (contrast(card, "rgb(0, 0, 0)") < 2) == (theme == "dark")
        colours = (
            "return [...new Set(arguments[0].map(e => getComputedStyle(e)[e.matches('text') ? 'fill' : 'color']))]"
        )
        for colour in reader.script(colours, reader.all("h1, td, th, a, small, .tag, output, svg text")):
            assert contrast(colour, card) >= 4.5, colour


def test_a_finger_reaches_a_slowdowns_curve_and_reads_its_points(reader, page):
    reader.open(page, screen=PHONE)
    assert reader.texts("[data-change=slower]")[0].startswith(
        f"MatMulV2 {inputs(64, 64)} confirmed chat: decode (the 90.0% of it that is measured) +99.8%"
    )
    reader.tap(reader.one("[data-change=slower] a"))
    assert reader.texts("h2") == ["MatMulV2"]
    reader.tap(reader.all("[data-key=curve] g circle")[1])
    assert reader.texts("[data-key=curve] output") == [f"6 µs at x = 128 {inputs('x', 64)}; spread 1%; was 2 µs"]
    reader.tap(reader.one("[data-key=curve] circle.stale"))
    assert "stale: its last measurement gave no good time" in reader.texts("[data-key=curve] output")[0]


def test_on_a_phone_a_link_is_large_and_leads_to_a_heading_that_shows(reader, page):
    reader.open(page, screen=PHONE)
    assert all(box["height"] >= 44 for box in reader.boxes("nav a"))
    reader.tap(reader.one("nav a[href$=kernels]"))
    [box] = reader.boxes("[id$='/kernels'] > h2")
    assert (
        reader.script("return document.elementFromPoint(...arguments).textContent", box["x"] + 5, box["y"] + 5)
        == "Kernels"
    )


def test_each_dot_of_a_dense_curve_gives_its_own_numbers_and_ticks_are_measured_sizes(reader, page):
    reader.open(page, f"{A3}/kernel/hcom_allReduce_")
    assert reader.texts("[data-key=curve] text.x")[:: len(reader.all("[data-key=curve] text.x")) - 1] == [
        "3 KiB",
        "3 MiB",
    ]
    assert "message size, log scale" in reader.texts("[data-key=curve] text")
    read = []
    for box in reader.boxes("[data-key=curve] g:last-of-type circle")[::7]:
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        reader.command("Input.dispatchMouseEvent", {"type": "mouseMoved", **place})
        read += reader.texts("[data-key=curve] output b")
    assert read == [f"{20 + size} µs" for size in range(100, 200, 7)]


def test_the_keyboard_sorts_a_table_and_walks_along_a_history(reader, page):
    reader.open(page)
    reader.tab_to("[data-key=slower] th:last-child button")
    reader.press(Keys.ENTER)
    assert reader.texts("[data-change=slower] td:last-child")[0] == "36 µs"
    reader.tab_to("[data-key=step] .plot")
    last, before = page.rows("events")[0][1:], page.rows("runs")[1]
    assert reader.texts("[data-key=step] output") == [
        f"34 µs at {last[0]}, run {last[1]} chat: decode; software: torch 2.9.0 → 2.10.0"
    ]
    assert reader.texts("[data-key=step] text.mark") == ["S"]
    reader.press(Keys.ARROW_LEFT)
    assert reader.texts("[data-key=step] output")[0].startswith(f"20.01 µs at {before[1]}")
    reader.press(Keys.HOME, Keys.ARROW_LEFT)
    assert reader.texts("[data-key=step] output b") == ["20 µs"]
    reader.tab_to("[data-key=roofline] .plot")
    assert "MatMulV2 bf16[" in reader.texts("[data-key=roofline] output")[0]


def test_a_mark_can_be_read_on_a_line_that_its_run_did_not_measure(reader, page):
    reader.open(page, f"{PRODUCTS}?case={len(page.chart('case', PRODUCTS)['series']) - 2}")
    reader.tab_to("[data-key=case] .plot")
    assert reader.texts("[data-key=case] output")[0].endswith(
        "not measured in this run; software: torch 2.9.0 → 2.10.0"
    )


def test_a_tables_search_order_and_length_are_in_its_address(reader, page):
    reader.open(page)
    assert (len(reader.all("[data-change=slower]")), len(reader.all("[data-change=faster]"))) == (25, 1)
    reader.one("[data-key=slower] .more").click()
    assert len(reader.all("[data-change=slower]")) == 30
    reader.one("[data-key=slower] input").send_keys("matmul [384,")
    for _ in range(2):
        reader.one("[data-key=slower] th:nth-child(2) button").click()
    changes = ["+120% slower", "+150% slower", "+200% slower", "+300% slower", "+600% slower"]
    assert reader.texts("[data-change=slower] td:nth-child(2)") == changes
    reader.open(page, reader.browser.current_url.partition("#")[2])
    assert reader.texts("[data-change=slower] td:nth-child(2)") == changes


def test_a_filtered_curve_survives_a_reload_and_has_its_numbers_as_text(reader, page):
    reader.open(page, PRODUCTS)
    reader.one("[data-key=curve] input").send_keys("448")
    reader.browser.refresh()
    reader.one("[data-key=curve] summary").click()
    assert reader.texts("[data-key=curve] .numbers .n") == [f"{7 * m} µs" for m in range(1, 10)]
    reader.one("nav a").click()
    reader.settle()
    assert reader.all("h1")
    reader.browser.back()
    reader.settle()
    assert reader.texts("h2") == ["MatMulV2"]


def test_charts_are_drawn_again_when_the_phone_turns(reader, page):
    reader.open(page, PRODUCTS, PHONE)
    reader.resize(PHONE[::-1])
    assert all(PHONE[0] < box["width"] < PHONE[1] for box in reader.boxes("svg"))


def test_an_address_that_names_nothing_opens_the_overview(reader, page):
    reader.open(page, "gone%?slower.sort=99&step=x&curve=-1")
    assert reader.texts("h1") == [page.verdict]


def test_markup_in_names_stays_text(reader, tmp_path):
    nights = Nights(tmp_path)

    def named(kernel, size, microseconds, **fields):
        return timed(
            Case.of(kernel, parse_specs(f"bf16[{size}]"), (), {"mode": MARKUP * (size > 8)}), microseconds, **fields
        )

    nights.run(1, *(named("Custom", size, 5.0) for size in (8, 64, 128)), cluster=MARKUP)
    broken, found = named(MARKUP, 8, 1.0, status="error", reason=MARKUP), Finding(MARKUP, "error", MARKUP, MARKUP)
    nights.run(0, named("Custom", 64, 9.0, remark="changed"), broken, cluster=MARKUP, findings=[found], torch=MARKUP)
    nights.step(MARKUP, [(named("Custom", 64, 1.0), 1, 0.5), (broken, 1, 0.5)])
    page = nights.page(Finding("cluster", "error", MARKUP, f"{MARKUP} ({A3})"))
    reader.open(page)
    for selector in (
        "#workloads b",
        "#workloads .tag",
        "#attention code",
        ".software",
        "[data-key=kernels] a",
        ".legend",
    ):
        assert any(MARKUP in text for text in reader.texts(selector)), selector
    links = reader.script(
        "return arguments[0].map(a => a.hash.slice(1))",
        reader.all("#workloads td > a:first-child, [data-key=kernels] a"),
    )
    headings = []
    for link in links:
        reader.open(page, link)
        headings += reader.texts("h2")
        assert (reader.browser.title, reader.script("return document.images.length")) == (
            f"opledger: {page.verdict}",
            0,
        )
    assert sorted(headings) == sorted([f"{MARKUP}: decode", MARKUP, "Custom"])


def all_clear(nights):
    nights.run(0, product(64, 10.1))
    return "All clear", "#attention", "Nothing."


def nothing_published(nights):
    shutil.rmtree(nights.root)
    nights.run(0, replace(product(64, 1.0), status="wrong", reason="differs from the reference"))
    return "Needs attention: 2 errors", "header", "Nothing is published."


def lost_rows(nights):
    run_id = nights.run(0, product(256, 40.0))
    nights.retract(0, run_id)
    return "No errors, 1 thing to look at", "[data-key=lost] td", f"MatMulV2 {inputs(256)}"


def suspect_value(nights):
    held = product(64, 30.0, status="suspect", reason="held back: usually 10 us")
    nights.run(0, held, findings=[Finding("suspect", "warning", f"{held.reason}; `opledger accept`", str(held.case))])
    return (
        "No errors, 1 thing to look at",
        "#attention",
        f"Suspect values MatMulV2 {inputs(64)} held back: usually 10 µs",
    )


def failed_cluster(nights):
    keep_findings(str(nights.root), [Finding("cluster", "error", "no host answers", "lab")])
    return "Needs attention: 1 error", "#workloads", "cluster failed: lab"


def change_in_a_trace(nights):
    nights.run(0, product(64, 15.0, remark="changed"), product(128, 100.0, remark="changed"))
    return "No errors, 1 thing to look at", "#workloads", "decode.json decode 30 µs +50.0% slower 100%"


@pytest.mark.parametrize("screen", [PHONE, LAPTOP])
@pytest.mark.parametrize(
    "state", [all_clear, nothing_published, lost_rows, suspect_value, failed_cluster, change_in_a_trace]
)
def test_each_state_shows_without_a_click(reader, tmp_path, state, screen):
    nights = Nights(tmp_path)
    nights.run(1, product(64, 10.0), product(128, 20.0))
    nights.step("decode.json", [(product(64, 1.0), 2, 1.0)])
    verdict, selector, words = state(nights)
    reader.open(nights.page(), screen=screen)
    assert reader.texts("h1") == [verdict]
    assert words in reader.texts(selector)[0]
    assert reader.script("return document.documentElement.scrollWidth") <= screen[0]
