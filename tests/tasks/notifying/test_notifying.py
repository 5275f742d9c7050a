import json
import logging
import re
from dataclasses import replace
from pathlib import Path

import pretend
import pytest
import yaml
from made_up import CPU
from pretend import size, sweep
from runs import add, faulty, run_options
from webhook import TOKEN

from opledger.core.errors import OpledgerError
from opledger.core.finding import Finding
from opledger.core.measurement import timestamp
from opledger.storage.location import store_at
from opledger.storage.workloads import reference_steps
from opledger.storage.workloads.reference_steps import Call, ReferenceStep
from opledger.tasks.nightly.setup import Setup
from opledger.tasks.nightly.summary import SKIPPED, Collection, Night
from opledger.tasks.notifying.announce import announce_missed_night, announce_night, announce_run
from opledger.tasks.running.request import Request

MARKUP = '<!channel> <at user_id="all">@everyone [here](there) <b>&amp;'


def with_notify(path, *urls):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"notify": list(urls)}))


class Cluster(pretend.Cluster):
    def __init__(self, directory, webhook):
        self.webhook, self.urls = webhook, [webhook.url]
        super().__init__(directory, [sweep()])

    def configure(self, *operators, **more):
        super().configure(*operators, **more)
        with_notify(self.directory / "config.yaml", *self.urls)

    @property
    def setup(self):
        return Setup.load(self.directory / "config.yaml", str(self.store))

    def told_of(self, outcome):
        announce_run(Request(str(self.store), self.directory / "config.yaml"), outcome)
        return self.webhook.take()

    def told(self, time_of=lambda *_: 100):
        return self.told_of(self.run(time_of, published=True))

    def told_of_night(self, *collections, snapshot="abc", **more):
        announce_night(self.setup, Night(list(collections), snapshot=snapshot, **more), "nightly")
        return self.webhook.take()


@pytest.fixture
def cluster(tmp_path, webhook, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("opledger"), "propagate", True)
    yield Cluster(tmp_path, webhook)
    # Notifying turns every error into a warning, which must not hide one from a test.
    assert not [record for record in caplog.get_records("call") if "failed in part" in record.getMessage()]


def failing(*sizes):
    return lambda case, *_: "crashed" if size(case) in sizes else 100


def test_a_slowdown_is_announced_once_with_its_size_its_effect_the_software_and_the_report(cluster):
    assert cluster.told() == cluster.told() == []
    cases = {size(case): case for case, _ in cluster.tried}
    calls = [Call(cases[1], 1, 0.1), Call(cases[2], 8, 0.8), Call(cases[4], 1, 0.1)]
    reference_steps.save(store_at(cluster.store), CPU, [ReferenceStep("chat", "decode", calls, {})])
    cluster.driver = "2.0"

    def slowed(case, *_):
        return {1: 500, 2: 200, 3: 50}.get(size(case), 100)

    (message,) = cluster.told(slowed)

    assert message["title"] == "opledger: 2 slowdowns"
    assert [line for line in message["message"].splitlines() if line.startswith("- ")] == [
        "- Add bf16[2,64]; bf16[2,64]: 100.0 to 200.0 µs (+100.0%), confirmed",
        "- Add bf16[1,64]; bf16[1,64]: 100.0 to 500.0 µs (+400.0%), confirmed",
        "- chat, decode: 1.0 to 2.2 ms (+120.0%)",
        "- driver 1.0 -> 2.0",
    ]
    assert "Add" in Path(re.search(r"Report: (\S+) on ", message["message"])[1]).read_text()
    assert cluster.told(slowed) == []


def test_a_slowdown_is_announced_although_its_cluster_timed_out_afterwards(cluster):
    cluster.told()
    began = timestamp()
    late = Collection(cluster.run(lambda *_: 500, published=True).cluster, "", "not finished within 60 s")

    (message,) = cluster.told_of_night(late, started_at=began)

    assert "not finished within 60 s" in message["message"]
    assert "100.0 to 500.0 µs (+400.0%), confirmed" in message["message"]
    assert cluster.told_of_night(late, started_at="2999-01-01T00:00:00+00:00") == []


@pytest.mark.parametrize(
    "text",
    [
        "clusters:\n  notify: [URL]",
        "workloads:\n  notify: URL",
        "keep:\n  - URL",
        "notify:\n  URL: 1\n  URL: 2",
        "URL: 1",
    ],
)
def test_a_misplaced_url_is_not_quoted_in_the_error(opledger, tmp_path, text):
    (tmp_path / "config.yaml").write_text(text.replace("URL", "'slack://hush/hush'"))
    result = opledger("deploy", "--print", "--config", "config.yaml")
    assert (result.status, "line" in result.err, "hush" in result.out + result.err) == (2, True, False)


def test_an_effect_on_a_partly_measured_step_says_so(cluster):
    cluster.told()
    step = ReferenceStep("chat", "decode", [Call(cluster.tried[0][0], 1, 0.1)], {"aten.sort.default": 0.9})
    reference_steps.save(store_at(cluster.store), CPU, [step])
    (message,) = cluster.told(lambda *_: 500)
    assert "100.0 to 500.0 µs (+400.0%), in the 10.0% of it that is measured" in message["message"]


def told_on(cluster, name, microseconds, **settings):
    cluster.configure([sweep(sizes=[1])], name=name, **settings)
    return cluster.told(lambda *_: microseconds)


def test_each_of_a_stacks_two_clusters_is_judged_by_its_own_history(cluster):
    assert told_on(cluster, "a", 100) == told_on(cluster, "b", 400) == []
    (message,) = told_on(cluster, "a", 200)
    assert "- a: Add bf16[1,64]; bf16[1,64]: +100% slower" in message["message"]
    assert told_on(cluster, "b", 250) == told_on(cluster, "a", 200) == []


def test_two_clusters_that_measure_in_different_ways_are_quiet(cluster):
    for _ in range(2):
        assert told_on(cluster, "a", 100) == told_on(cluster, "b", 400, cache="cold") == []


def test_a_slowdown_that_no_table_takes_is_announced(cluster):
    assert told_on(cluster, "a", 100) == told_on(cluster, "b", 100) == []
    (rules := store_at(cluster.store).rules(CPU)).mkdir(parents=True, exist_ok=True)
    (rules / "methods.yaml").write_text("cluster: b")
    (message,) = told_on(cluster, "a", 500)
    assert "+400% slower" in message["message"]
    assert told_on(cluster, "a", 500) == []


def test_a_speed_up_is_quiet_and_writes_no_report(cluster):
    assert cluster.told() == cluster.told(lambda *_: 20) == []
    assert not (cluster.store / "reports").exists()


def test_a_failure_is_news_until_it_is_known_and_again_once_it_was_cured(cluster):
    (first,) = cluster.told(failing(1))
    assert "- test: Add bf16[1,64]; bf16[1,64]: crashed, as the test said" in first["message"]
    assert cluster.told(failing(1)) == []
    # A run of other cases neither cures it nor makes it news.
    cluster.configure([sweep(sizes=[8])])
    assert cluster.told() == []
    cluster.configure([sweep()])
    (second,) = cluster.told(failing(1, 2))
    assert ("bf16[2,64]" in second["message"], "bf16[1,64]" in second["message"]) == (True, False)
    assert "Still open, and announced before: 1" in second["message"]
    assert cluster.told(failing(2)) == []
    (third,) = cluster.told(failing(1, 2))
    assert "bf16[1,64]" in third["message"]


def test_a_failed_cluster_is_announced_once_and_does_not_cure_its_cases(cluster):
    summary = cluster.run(failing(1), published=True)
    reached = Collection("test", summary.stack, "a case crashed", runs=(summary.run_id,), findings=summary.findings)
    (first,) = cluster.told_of_night(reached)
    assert first["title"] == "opledger: new failures"
    (second,) = cluster.told_of_night(Collection("test", "", "no worker within 60 s"))
    assert "Failed clusters:\n- test: no worker within 60 s" in second["message"]
    assert cluster.told_of_night(Collection("test", "", "no worker within 61 s")) == []
    assert cluster.told_of_night(reached) == []
    assert len(cluster.told_of_night(Collection("test", "", "no worker within 60 s"))) == 1


def test_an_engine_error_is_known_whatever_its_figure(cluster):
    summary = cluster.run(published=True)

    def off_by(ratio):
        finding = Finding("engine-error", "error", f"the prediction is {ratio} of the engine's step", "chat, decode")
        return cluster.told_of(replace(summary, findings=[finding]))

    (message,) = off_by(0.7)
    assert "Predictions miss the real engine:\n- test: chat, decode: the prediction is 0.7" in message["message"]
    assert off_by(0.72) == []


def test_a_run_that_ends_in_an_error_says_that_nothing_was_published(cluster):
    (message,) = cluster.told_of(OpledgerError("node1 cannot be reached"))
    assert message["title"] == "opledger: failed clusters; not published"
    assert "node1 cannot be reached" in message["message"]
    assert "Report: none was written" in message["message"]
    assert cluster.told_of(OpledgerError("node1 cannot be reached")) == []


def test_another_clusters_run_does_not_make_a_failed_run_news_again(cluster):
    for messages in (1, 0):
        cluster.configure([sweep()], name="a")
        assert len(cluster.told_of(OpledgerError("node1 cannot be reached"))) == messages
        assert told_on(cluster, "b", 100) == []


def test_a_rollback_that_holds_is_announced_once(cluster):
    held = [Finding("rollback", "warning", "the rollback to snapshot abc holds")]
    assert "Not published:\n- the rollback" in cluster.told_of_night(notes=held)[0]["message"]
    assert cluster.told_of_night(notes=held) == []


def test_an_overdue_night_that_then_skips_itself_is_one_message(cluster, webhook):
    for _ in range(2):
        announce_missed_night(cluster.setup, "nightly", SKIPPED, "The night is overdue")
        assert len(webhook.take()) == 1
        assert cluster.told_of_night(faults=[f"{SKIPPED}: it began 8.0 h late"], snapshot=None) == []
        assert cluster.told_of_night() == []


def test_a_failed_delivery_is_a_warning_without_the_url_and_goes_with_the_next_run(cluster, webhook, caplog):
    caplog.set_level(logging.DEBUG)
    webhook.status = 500
    assert cluster.told(failing(1)) == []
    warned = {record.getMessage().partition(";")[0] for record in caplog.records if record.levelno >= logging.WARNING}
    assert warned == {"notify[0]: the service did not take the message"}
    assert TOKEN not in caplog.text
    webhook.status = 200
    (late,) = cluster.told(failing(1))
    assert "bf16[1,64]" in late["message"]
    assert cluster.told(failing(1)) == []


def test_a_url_that_fails_keeps_no_other_from_its_message(cluster):
    cluster.urls.insert(0, f"nowhere://{TOKEN}")
    cluster.configure([sweep()])
    assert (len(cluster.told(failing(1))), cluster.told(failing(1))) == (1, [])


def test_a_damaged_memory_costs_only_a_repeated_message(cluster):
    cluster.told(failing(1))
    (cluster.store / "notified.json").write_text('{"known": 3')
    assert (len(cluster.told(failing(1))), cluster.told(failing(1))) == (1, [])


def test_markup_in_a_name_stays_text_and_on_its_line(cluster, webhook):
    cluster.urls.append(f"mmost://{webhook.address}/{TOKEN}")
    cluster.configure([sweep()])
    hook, chat = cluster.told_of_night(Collection("test", "", f"{MARKUP}\nReport: elsewhere\x1b[2J"))
    assert f"- test: {MARKUP} Report: elsewhere [2J" in hook["message"].splitlines()
    shown = json.dumps(chat, ensure_ascii=False)
    assert not [markup for markup in ("<!channel>", "<at", "@everyone", "](", "<b>") if markup in shown]
    assert "channel" in shown


def test_a_message_of_many_failures_stays_short(cluster):
    cluster.configure([sweep(sizes=range(1, 41))])
    (message,) = cluster.told(failing(*range(2, 41)))
    assert "- and 34 more" in message["message"]
    assert len(message["message"].encode()) < 2000


@pytest.mark.parametrize("value", [f"hooks.example/{TOKEN}", [{"url": f"json://{TOKEN}"}], {TOKEN: 1}])
def test_a_setting_that_is_no_url_is_refused_without_quoting_it(opledger, tmp_path, value):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"notify": value}))
    result = opledger("doctor", "--config", "config.yaml")
    assert (result.status, "Apprise URLs" in result.err, TOKEN in result.err) == (2, True, False)


def test_deploy_refuses_a_url_that_apprise_cannot_read(opledger, tmp_path):
    (tmp_path / "opledger.yaml").write_text(f"notify: nowhere://{TOKEN}")
    result = opledger("deploy", "--print")
    assert (result.status, "notify[0]" in result.err, TOKEN in result.err) == (2, True, False)


def test_doctor_sends_a_test_message_only_when_asked(opledger, tmp_path, webhook, monkeypatch):
    monkeypatch.setattr("opledger.tasks.cluster.doctor.examine", lambda target: ({}, [], None))
    (tmp_path / "config.yaml").write_text(f"notify: {webhook.url}")
    assert (opledger("doctor", "--config", "config.yaml").status, webhook.take()) == (0, [])
    assert opledger("doctor", "--config", "config.yaml", "--notify").status == 0
    assert [each["title"] for each in webhook.take()] == ["opledger: a test"]
    webhook.status = 403
    refused = opledger("doctor", "--config", "config.yaml", "--notify", "--json")
    assert (refused.status, refused.json["findings"][0]["place"]) == (1, "notify[0]")
    assert TOKEN not in refused.out + refused.err
    assert opledger("doctor", "--notify").status == 2


@pytest.mark.services
def test_a_real_run_tells_of_its_failure_and_keeps_the_url_from_the_store_and_prefect(
    opledger, prefect, tmp_path, webhook
):
    from prefect.client.orchestration import get_client

    options = run_options(tmp_path, [add(8), faulty("OneWrong")])
    with_notify(tmp_path / "config.yaml", webhook.url)
    result = opledger("run", *options)
    (message,) = webhook.take()
    assert (result.status, result.json["cases"]["ok"], "OneWrong" in message["message"]) == (1, 1, True)
    with get_client(sync_client=True) as client:
        parameters = str([run.parameters for run in client.read_flow_runs()])
    stored = b"".join(path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file())
    assert TOKEN not in result.out + result.err + parameters + stored.decode(errors="replace")


@pytest.mark.services
def test_a_run_that_cannot_reach_its_cluster_fails_later_reports(opledger, prefect, tmp_path):
    options = run_options(tmp_path, [add(8)], cluster={"python": str(tmp_path / "no-python")})
    assert opledger("run", *options).status == 1
    report = opledger("report", "--store", tmp_path / "store", "--fail-on", "error", "--json")
    assert (report.status, report.json["findings"][0]["check"]) == (1, "cluster")
