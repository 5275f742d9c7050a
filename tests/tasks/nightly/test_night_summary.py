from opledger.core.finding import Finding
from opledger.storage.runs import RunDirectory
from opledger.storage.store import Store
from opledger.tasks.nightly.setup import read_collection
from opledger.tasks.nightly.summary import Collection, Night


def test_a_night_names_each_cluster_that_failed_and_what_it_published():
    night = Night([Collection("a3", "A/b/c"), Collection("a2", "", "cannot reach host n1")], snapshot="abc")
    assert (night.ok, night.failed_clusters) == (False, ["a2"])
    assert night.message == "a2 failed: cannot reach host n1. Published snapshot abc."


def test_a_hosts_words_stay_text_in_the_artifacts():
    night = Night([Collection("a", "", "x | <img src=y>\n[link](z)")])
    for page in (night.summary_page(), night.findings_page()):
        assert r"x \| \<img src=y\> \[link\](z)" in page


def test_an_error_is_listed_before_any_number_of_warnings():
    findings = [*(Finding("noise", "warning", f"case {n}") for n in range(300)), Finding("values", "error", "wrong")]
    lines = Night([Collection("a", "", findings=findings)]).findings_page().splitlines()
    assert lines[2] == "| error | values | a | wrong |"
    assert lines[-1].startswith("101 more")


def test_a_run_that_went_to_another_store_fails_its_cluster(tmp_path):
    assert "same store" in read_collection(Store(tmp_path), Collection("a", "", runs=("elsewhere",))).fault


def test_a_retry_that_measured_the_rest_clears_the_first_runs_failures(tmp_path):
    store = Store(tmp_path)
    for run_id, cases in (("first", {"ok": 3, "crashed": 2}), ("second", {"ok": 2})):
        RunDirectory(store.runs / run_id).write("manifest", {"stack": "A/b/c", "state": "finished", "cases": cases})
    RunDirectory(store.runs / "first").add_findings([Finding("host", "error", "lost host n1")])
    collection = read_collection(store, Collection("a", "", runs=("first", "second")))
    assert (collection.stack, collection.cases, collection.findings) == ("A/b/c", {"ok": 5}, [])


def test_a_failed_case_is_no_failed_cluster_but_a_lost_host_or_another_fault_is():
    crashed, lost = Finding("crashed", "error", "signal 11", "Add"), Finding("host", "error", "n1 is gone")
    collections = [
        Collection("a", "", "Add: signal 11 (and 1 more errors)", findings=[crashed]),
        Collection("b", "", "n1 is gone", findings=[crashed, lost]),
        Collection("c", "", "not finished within 60 s", findings=[crashed]),
    ]
    assert [each.place for each in Night(collections).own_findings] == ["b", "c"]
