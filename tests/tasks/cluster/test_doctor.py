import pytest
from ascend_host import ascend_cluster, npu_smi
from runs import add, run_options

from opledger.collectors.ascend.npu_health import read_table


def doctor(opledger, directory, cluster):
    return opledger("doctor", *run_options(directory, cluster=cluster)[:2], "--json")


def test_a_sound_host_is_described(opledger, tmp_path):
    result = doctor(opledger, tmp_path, ascend_cluster(tmp_path))
    assert (result.status, result.json["findings"]) == (0, [])
    described = {"chip": "Ascend910_9392", "cann": "8.5.0", "torch_npu": "2.9.0", "vllm-ascend": "0.15.0"}
    described |= {"health": "OK", "other users": "none", "msprof": str(tmp_path / "msprof"), "driver": "unknown"}
    assert result.json["clusters"][0].items() >= described.items()


def test_every_fault_is_reported_with_a_remedy(opledger, tmp_path):
    table = npu_smi(health=["Alarm", "OK"], users=[(1, 4242, "vllm")])
    result = doctor(opledger, tmp_path, ascend_cluster(tmp_path, table, msprof=False))
    messages = {finding["check"]: finding["message"] for finding in result.json["findings"]}
    assert result.status == 1
    assert "set_env.sh" in messages["msprof"]
    assert messages["npu-health"].startswith("health is Alarm; see `npu-smi info -t health -i 0`")
    assert messages["npu-busy"].startswith("in use by process 4242 vllm; stop it")


@pytest.mark.parametrize(
    ("table", "stack", "cause"),
    [
        (npu_smi(users=[(0, 4242, "vllm")]), None, "in use by process 4242"),
        (None, "ATLAS_800_A2_376T_64G/vllm_ascend/vllm0.18.0_cann8.5", "device is Ascend910_9392 and vllm is 0.15.0"),
    ],
    ids=["busy card", "other stack"],
)
def test_an_unfit_cluster_is_not_measured(prefect, opledger, tmp_path, table, stack, cause):
    cluster = ascend_cluster(tmp_path, table) | {"stack": stack}
    result = opledger("run", *run_options(tmp_path, [add(1)], cluster=cluster))
    assert result.status == 1
    assert cause in result.json["error"]
    assert not (tmp_path / "store/measurements").exists()


def test_a_cpu_under_a_name_of_the_users_is_a_warning(opledger, tmp_path):
    result = doctor(opledger, tmp_path, {"stack": "CPU_Other/pytorch/any"})
    assert result.status == 0
    assert "filed under the configured name CPU_Other" in result.json["findings"][0]["message"]


def checks(table, devices, tolerated=()):
    return [(each.check, each.severity, each.place) for each in read_table(table, devices, "h", tolerated)]


def test_only_the_clusters_own_cards_count():
    assert checks(npu_smi(health=["OK", "Critical"], users=[(1, 7, "python")]), {0}) == []


def test_a_card_that_npu_smi_does_not_list_is_unknown():
    assert checks(npu_smi(), {2}) == [("npu-health", "error", "h:npu2")]


def test_unreadable_output_is_not_taken_for_idle_cards():
    assert ("npu-busy", "error", "h") in checks("DrvMngGetConsoleLogLevel failed", {0})


def test_a_recorded_table_shows_its_warning(shared_data):
    table = (shared_data / "hosts/npu-smi-info-910b1.txt").read_text()
    assert ("npu-health", "error", "h:npu1") in checks(table, {1})
    assert ("npu-health", "warning", "h:npu1") in checks(table, {1}, tolerated=["Warning"])
