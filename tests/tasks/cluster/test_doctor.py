import json
import pkgutil
import sys
import zipfile
from pathlib import Path

import pytest
from ascend_host import ascend_cluster, npu_smi
from runs import add, run_options

from opledger.collectors.ascend.npu_health import read_table
from opledger.collectors.operators import builtin
from opledger.tasks.config import Configuration
from opledger.tasks.trying.archive import write_archive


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
    result = doctor(opledger, tmp_path, ascend_cluster(tmp_path, table, msprof=False, STAND_IN_NO_ATB="1"))
    messages = {finding["check"]: finding["message"] for finding in result.json["findings"]}
    assert result.status == 1
    assert "set_env.sh" in messages["msprof"]
    assert "libatb.so" in messages["atb"] and "nnal/atb/set_env.sh" in messages["atb"]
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


@pytest.mark.services
def test_the_deep_mode_tries_every_family_of_kernels_and_the_collectives(opledger, tmp_path):
    result = opledger("doctor", "--deep", "--json")
    parts = result.json["clusters"][0]["parts"]
    families = {module.name for module in pkgutil.iter_modules(builtin.__path__)} - {"overheads"}
    assert parts == dict.fromkeys([*(f"kernels, {each}" for each in families), "collectives, 2 ranks in tier 0"], "ok")
    assert (result.status, list(tmp_path.iterdir())) == (0, [])


@pytest.mark.services
def test_each_failing_part_has_a_remedy_and_the_archive_has_the_evidence_and_no_secret(opledger, tmp_path):
    cluster = ascend_cluster(tmp_path, STAND_IN_NO_ATB="1", STAND_IN_NO_ROUTE="1", HF_TOKEN="hf_first")
    cluster["prefix"] = ["env", "DB_PASSWORD=second-one"]
    talk = (
        'import os; print("with", os.environ["HF_TOKEN"], os.environ["DB_PASSWORD"], "API_KEY=third s3://a:fourth@b")'
    )
    with (tmp_path / "vllm_ascend/utils.py").open("a") as file:
        file.write(f"{talk}\n")
    cluster["python"] = sys.executable
    result = opledger("doctor", *run_options(tmp_path, cluster=cluster)[:2], "--archive", "report.zip")
    assert result.status == 1
    for line in ("failed       ATB", "ok           profiler capture", "failed       collectives, 2 ranks in tier 2"):
        assert line in result.out
    assert "skipped      kernels, deepseek_v4" in result.out
    assert "error [atb]" in result.out and "source nnal/atb/set_env.sh" in result.out
    assert "EI0006: Getting socket times out.; check each host's `address`" in result.out
    with zipfile.ZipFile(tmp_path / "report.zip") as archive:
        names, content = archive.namelist(), b"".join(map(archive.read, archive.namelist()))
    assert {"report.json", "test/manifest.json"} <= set(names) and any("op_summary" in name for name in names)
    assert "report.json" in result.out
    assert b"with ******** ********** API_KEY=***** s3://********@b" in content
    assert not [secret for secret in (b"hf_first", b"second-one", b"third", b"fourth") if secret in content]
    assert opledger("doctor", "--archive", "report.zip").status == 2


def test_an_archive_that_cannot_be_written_is_refused_before_anything_is_tried(opledger):
    result = opledger("doctor", "--archive", "nowhere/report.zip", "--json")
    assert (result.status, "nowhere is not a directory" in result.json["error"]) == (2, True)


def test_a_secret_is_blanked_however_it_was_set_or_printed(tmp_path):
    script = """export HF_TOKEN=hush-1 S3_SECRET_KEY='hush 2'; K8S_TOKEN=hush-3 && exec "$@\""""
    cluster = {"prefix": ["docker", "--env=X_TOKEN=hush-4", "bash", "-c", script]}
    target = Configuration.load(Path(run_options(tmp_path, cluster=cluster)[1])).targets[0]
    kept = "max_tokens=4096 from https://example.org/a@b"
    lines = ["with hush-1, hush 2, hush-3 and hush-4", "API_KEY_2=hush", "api_key='hush'", "hf_token: hush", kept]
    lines += ["Authorization: Bearer hush", "https://me:p@hush@host", "DB_PASSWORD=a@hush", '{"password": "hush"}']
    (log := tmp_path / "run/logs/0/rank0.log").parent.mkdir(parents=True)
    log.write_text("\n".join(lines))
    write_archive(tmp_path / "report.zip", {"findings": lines}, [(target, tmp_path / "run")])
    with zipfile.ZipFile(tmp_path / "report.zip") as archive:
        assert not [name for name in archive.namelist() if b"hush" in archive.read(name)]
        assert kept in json.loads(archive.read("report.json"))["findings"]
