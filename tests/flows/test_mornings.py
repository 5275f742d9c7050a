"""What the owner finds in the morning after real nights of `opledger serve`."""

import os
import re
import subprocess
from pathlib import Path

import pandas as pd
import psutil
import pytest
import yaml
from prefect_site import Api, eventually, free_port
from runs import COMMAND, PATIENT
from webhook import TOKEN

pytestmark = pytest.mark.services


class Served(Api):
    def __init__(self, directory, process, port):
        assert process.stdout.readline().startswith("schedule: ")
        super().__init__(port, (directory / "prefect/opledger-serve/password").read_text().strip())
        self.process, self.sleep = process, directory / "sleep"

    def night(self, sleep_s):
        self.sleep.write_text(str(sleep_s))
        ending = self.ending(self.trigger())
        assert ending["type"] == "COMPLETED", ending["message"]

    def worker(self, pool):
        return next(each for each in psutil.Process(self.process.pid).children() if each.cmdline()[-1] == pool)


@pytest.fixture
def served(tmp_path, webhook):
    plugin = str(Path(__file__).with_name("slowed_operator.py"))
    suite = {"plugins": plugin, "operators": [{"kernel": "Slowed", "inputs": "fp32[64]"}]}
    config = {
        "clusters": {"local": {"device": "cpu", "env": {"SLEEP": str(tmp_path / "sleep")}}},
        "suites": "suite.yaml",
        "measure": PATIENT,
        "nightly": {"cron": None},
        "notify": [webhook.url],
    }
    for name, content in (("suite", suite), ("opledger", config)):
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(content))
    env = os.environ | {"PREFECT_HOME": str(tmp_path / "prefect"), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    command = [*COMMAND, "serve", "--port", str(port := free_port())]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Served(tmp_path, process, port)
        finally:
            process.terminate()


def test_a_kernel_that_slows_in_the_second_night_is_one_message_and_leads_that_nights_page(
    served, webhook, browser, tmp_path
):
    served.night(0.01)
    assert webhook.take() == []
    served.night(0.2)

    (message,) = webhook.take()
    before, after = pd.read_parquet(tmp_path / "opledger-store/measurements").sort_values("sequence").median_us
    assert f"- Slowed fp32[64]: {before / 1000:.1f} to {after / 1000:.1f} ms" in message["message"]
    page = Path(re.search(r"Report: (\S+) on ", message["message"])[1])
    assert page == max((tmp_path / "opledger-store/reports").glob("night-*.html"))
    for width, height in ((390, 720), (1280, 800)):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get(page.as_uri())
        (row,) = browser.find_elements("css selector", '[data-change="slower"]')
        assert row.is_displayed()
        assert "Slowed" in row.text
        assert f"{after / before - 1:+,.0%}" in row.text
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        assert browser.get_log("browser") == []
    kinds = ("deployments", "work_pools", "flow_runs", "task_runs", "logs", "artifacts")
    assert TOKEN not in str([served.post(f"/{kind}/filter") for kind in kinds])
    written = (path for folder in ("opledger-store", "prefect") for path in (tmp_path / folder).rglob("*"))
    assert not [path for path in written if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_serve_announces_a_crashed_night_an_overdue_one_and_its_own_end(served, webhook):
    def told():
        (message,) = eventually(webhook.take, "a message")
        return message["message"]

    served.sleep.write_text("1000")
    night = served.trigger()
    eventually(lambda: served.children(night, "local"), "the night's cluster")
    worker = served.worker("opledger")
    for process in worker.children(recursive=True):
        process.kill()
    assert re.search(r"The night of [\d :-]+ UTC crashed", told())

    worker.suspend()
    due = (pd.Timestamp.now("UTC") - pd.Timedelta(hours=3)).isoformat()
    deployment = served.deployment("opledger-nightly/nightly")["id"]
    state = {"type": "SCHEDULED", "state_details": {"scheduled_time": due}}
    served.post(f"/deployments/{deployment}/create_flow_run", state=state)
    assert "is overdue: it has not begun" in told()

    worker.kill()
    assert "`opledger serve` has ended: Prefect's worker-opledger has stopped" in told()
    assert (served.process.wait(), webhook.take()) == (1, [])
