"""Hosts as they really are: other chips' tables, containers, source builds, and noisy logins."""

import json
import sys

import pytest
from ascend_host import ascend_cluster, npu_smi
from runs import run_options

from opledger.collectors.ascend.npu_health import read_table
from opledger.collectors.ascend.npu_smi import chips_in
from opledger.collectors.launch.hosts import Host, HostConnections
from opledger.core.errors import InputError
from opledger.tasks.cluster.survey import assumed_shape, survey
from opledger.tasks.config import Configuration

A2 = "ATLAS_800_A2_376T_64G/vllm_ascend/vllm0.15.0_torch2.9.0_cann8.5"


def dies(*physical_ids, used_mb=3000):
    """An A3's table, which has two dies on a card."""
    text = "| NPU   Name | Health | Power(W)    Temp(C)    Hugepages-Usage(page)|\n"
    text += "| Chip  Phy-ID | Bus-Id | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB) |\n+====+\n"
    for die in physical_ids:
        text += f"| {die // 2}   Ascend910 | OK | -   35   0    / 0 |\n"
        text += f"| {die % 2}   {die} | 0000:97:00.0 | 0   0    / 0   {used_mb}/ 65536 |\n+====+\n"
    text += "| NPU     Chip | Process id | Process name | Process memory(MB) |\n"
    return text + "".join(f"| No running processes found in NPU {card} |\n" for card in {d // 2 for d in physical_ids})


A_950 = """\
| NPU ID | Name        | Health       | Power(W)    Temp(C)           Hugepages-Usage(page) |
|        |             | Bus-Id       | NPU Util(%) Memory-Usage(MB)  HBM-Usage(MB)         |
| 3      | Ascend950PR | OK           | 190.0       45                0     / 0             |
|        |             | 0000:21:00.0 | 0           0    / 0          6900  / 131072        |
| NPU ID | Process id | Process name | Process memory(MB) |
"""


def said(table, device):
    return [(each.severity, each.message) for each in read_table(table, {device}, "h")]


def test_a_table_is_read_by_its_headers():
    assert said(A_950 + "| No running processes found in NPU 3 |", 3) == []
    [(severity, message)] = said(A_950 + "| 3 | 77 | VLLM Worker | 900 |", 3)
    assert (severity, "process 77 VLLM Worker" in message) == ("error", True)
    assert [(chip.physical_id, chip.memory_mb) for chip in chips_in(dies(5, 6))] == [
        (5, (3000, 65536)),
        (6, (3000, 65536)),
    ]


def test_memory_in_use_without_a_process_is_another_containers():
    [(severity, message)] = said(dies(0, used_mb=55100), 0)
    assert (severity, "55,100 of 65,536 MB in use" in message) == ("warning", True)


@pytest.mark.parametrize(
    "table", [dies(0).replace("Health", "State"), dies(0).replace("| OK ", ""), dies(0) + "| 0 | what is this |", A_950]
)
def test_a_table_that_cannot_be_read_is_never_taken_for_a_free_and_healthy_card(table):
    assert "error" in [severity for severity, _ in said(table, 3 * (table == A_950))]


@pytest.mark.parametrize(
    ("old", "new", "lacking"),
    [
        ("HBM-Usage(MB)", "HBM-Usage(GB)", "memory"),
        ("55100/ 65536", "", "memory"),
        ("found in NPU 0", "found in NPU 1", "processes"),
        ("No running processes found in NPU 0", "0   7 | 77 | vllm | 900", "processes"),
    ],
)
def test_a_card_whose_memory_or_processes_are_not_shown_may_be_busy(old, new, lacking):
    severity, message = said(dies(0, used_mb=55100).replace(old, new), 0)[0]
    assert (severity, f"it may be busy: its {lacking}" in message) == ("warning", True)


def target(directory, cluster):
    (directory / "config.yaml").write_text(json.dumps({"clusters": {"box": cluster}}))
    return Configuration.load(directory / "config.yaml").targets[0]


def test_a_container_has_the_ranks_and_locks_of_its_physical_dies_and_no_credentials_are_recorded(tmp_path):
    url = "https://me:p@ss@example.org/simple?token=secret http://example.org/b"
    site = survey(target(tmp_path, ascend_cluster(tmp_path, dies(5, 6), TORCH_INDEX_URL=url)))
    assert {rank: (slot.index, slot.identity) for rank, slot in site.slots.items()} == {5: (0, "npu5"), 6: (1, "npu6")}
    assert site.provenance.environment["TORCH_INDEX_URL"] == "https://example.org/simple http://example.org/b"


def test_a_host_of_two_groups_is_measured_within_one(tmp_path):
    assert assumed_shape(target(tmp_path, {"stack": A2, "devices": [8, 9]})).ranks == {0, 1}
    with pytest.raises(InputError, match="from one group, 0 to 7 or 8 to 15"):
        assumed_shape(target(tmp_path, {"stack": A2, "devices": [7, 8]}))


def test_a_version_that_names_no_release_is_not_guessed_and_the_user_can_name_it(opledger, tmp_path):
    cluster = ascend_cluster(tmp_path, vllm_ascend="0.1.dev2743+g0123abcde")
    doctor = ("doctor", *run_options(tmp_path, cluster=cluster)[:2])
    refused = opledger(*doctor)
    named = opledger(*doctor, "--stack", "ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.18.0_torch2.13.0_cann8.5")
    assert [(each.status, "0.1.dev2743+g0123abcde" in each.out) for each in (refused, named)] == [(1, True), (0, True)]


def test_an_npu_that_torch_cannot_see_is_not_passed_over_in_silence(tmp_path):
    cluster = ascend_cluster(tmp_path, npu_smi(), ASCEND_RT_VISIBLE_DEVICES="1,0")
    (tmp_path / "torch_npu.py").write_text("class npu:\n    is_available = staticmethod(lambda: False)")
    cluster["env"]["PYTHONPATH"] = str(tmp_path)
    [finding] = survey(target(tmp_path, cluster)).findings
    assert (finding.severity, "ASCEND_RT_VISIBLE_DEVICES is '1,0'" in finding.message) == ("warning", True)


def test_a_login_that_prints_without_a_line_ending_and_takes_only_one_line_is_reached():
    login = 'printf Welcome; [ "$(printf %s "$0" | wc -l)" = 0 ] && exec sh -c "$0"'
    host = Host("node", sys.executable, ("sh", "-c", login))
    with HostConnections([host]) as connections:
        assert (connections.lost(host), connections.call([host], 60, ["true"])[0]["code"]) == ("", 0)


def test_a_prefix_that_never_starts_the_agent_is_given_up():
    host = Host("queue", sys.executable, prefix=("sh", "-c", "cat >/dev/null; :"), connect_s=0.2)
    with HostConnections([host]) as connections:
        assert "no answer within 0.2 s" in connections.lost(host)
