import json
import shutil

import pytest
from made_up import timed
from published import all_reduce, inputs, night, product

from opledger.core.case import Case
from opledger.core.finding import Finding
from opledger.core.tensors import parse_specs
from opledger.storage.location import store_at
from opledger.tasks.report import write_report

pytestmark = pytest.mark.services

HOSTILE = "</script><img src=x onerror=document.title='run'>{0}\"&amp;"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    root = tmp_path_factory.mktemp("browser")
    rows = [
        product(64 * m, m * n, n=64 * n, flops=10**6, bytes_moved=10**4 * m) for m in range(1, 10) for n in range(1, 9)
    ]
    night(root, *rows, all_reduce(1024, 20.0), all_reduce(4096, 20.0))
    named = [
        timed(Case.of("Custom", parse_specs(f"bf16[{size}]"), (), {"mode": mode}), size)
        for size in (64, 128, 256)
        for mode in ([HOSTILE] if size > 64 else ["plain"])
    ]
    broken = timed(product(8, 1.0).case, 1.0, status="error", reason=HOSTILE)
    night(
        root,
        *named,
        broken,
        product(64, 9.0, n=128),
        findings=[Finding(HOSTILE, "error", HOSTILE, HOSTILE, HOSTILE, "<b>")],
    )
    write_report(store_at(root), root / "report.html")
    return root / "report.html"


@pytest.fixture(scope="module")
def browser(page):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium or not driver:
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for argument in ("--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe"):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        opened.get("about:blank")
        opened.get_log("performance")
        opened.get(page.as_uri())
        yield opened


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def test_the_page_asks_for_nothing_and_logs_nothing(browser, page):
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    asked = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert asked - {"data:,"} == {page.as_uri()}
    assert browser.get_log("browser") == []


def test_hostile_names_stay_text(browser):
    assert browser.title == "opledger: Needs attention: 1 error"
    assert texts(browser, "img") == []
    for selector in ("#attention code", ".reason", ".legend"):
        assert any(HOSTILE in text for text in texts(browser, selector))


def test_every_chart_is_drawn(browser):
    assert len(texts(browser, ".chart svg")) == len(texts(browser, ".chart")) >= 6
    assert not any("NaN" in svg.get_attribute("outerHTML") for svg in browser.find_elements("css selector", "svg"))


def test_choosing_a_curve_draws_its_points(browser):
    from selenium.webdriver.support.select import Select

    points = ".chart:has(select) circle title"
    assert texts(browser, points)[0] == "64: 9 µs, spread 1%, was 2 µs"
    Select(browser.find_element("css selector", "select")).select_by_visible_text(inputs("x", 512))
    assert texts(browser, points) == [f"{64 * m}: {8 * m} µs, spread 1%" for m in range(1, 10)]
