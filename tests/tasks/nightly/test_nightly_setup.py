"""`opledger init`, what `deploy` would make, and the files that a production setup installs."""

import re
import shlex
import subprocess
from importlib.resources import files

import pytest
import yaml
from prefect_site import service_environment

from opledger.core.errors import InputError
from opledger.flows.server import NO_TELEMETRY
from opledger.tasks.config import Configuration
from opledger.tasks.config_schema import Config
from opledger.tasks.nightly.setup import Setup

SHIPPED = files("opledger.deployments")


def printed(opledger, *options):
    return {each["name"]: each for each in yaml.safe_load(opledger("deploy", "--print", *options).out)["deployments"]}


def test_the_shipped_prefect_file_is_what_deploy_makes_of_the_example(opledger):
    example = str(SHIPPED / "clusters.yaml")
    made = opledger("deploy", "--print", "--config", example).out
    assert made.replace(example, "/etc/opledger/opledger.yaml") == (SHIPPED / "prefect.yaml").read_text()


def test_init_writes_a_configuration_that_deploys_and_never_overwrites_it(opledger, tmp_path):
    assert opledger("init").status == 0
    assert list(printed(opledger)) == ["nightly", "manual", "local"]
    (tmp_path / "opledger.yaml").write_text("suites: mine.yaml")

    again = opledger("init")
    added = opledger("init", "--services", "--json")

    assert (again.status, "already exists" in again.err) == (2, True)
    assert added.json["written"] == ["prefect.env", "opledger-server.service", "opledger-worker@.service"]
    assert (tmp_path / "opledger.yaml").read_text() == "suites: mine.yaml"
    assert (tmp_path / "prefect.env").stat().st_mode & 0o077 == 0


def test_the_commented_keys_are_valid_and_show_the_real_defaults(tmp_path):
    path = tmp_path / "uncommented.yaml"
    path.write_text(re.sub(r"(?m)^( *)# ( *(- )?[a-z_0-9]+:)", r"\1\2", (SHIPPED / "opledger.yaml").read_text()))
    configuration = Configuration.load(path)
    assert [target.name for target in configuration.targets] == ["local", "a3", "a3", "queued"]
    for key in ("nightly", "collect", "keep"):
        assert key in configuration.config.model_fields_set
        assert getattr(configuration.config, key).model_dump() == getattr(Config(), key).model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nightly: {cron: at night}", "nightly.cron: 'at night' is not a schedule"),
        ("nightly: {timezone: Asia/Shanghia}", "write it like Asia/Shanghai"),
        ("nightly: {work_pool: prefect-pool}", "not start with prefect"),
        ("clusters: {a: {collect: {timeout: soon}}}", "clusters.a.collect.timeout"),
        ("nightly: {store: 's3://key:hunter2@bucket/store'}", "must not hold credentials"),
        ("clusters: {a: {env: [TOKEN=hunter2]}}", "clusters.a.env: should be `NAME: value` lines"),
    ],
)
def test_a_bad_configuration_is_refused_without_repeating_a_secret(opledger, tmp_path, text, message):
    (tmp_path / "opledger.yaml").write_text(text)
    result = opledger("deploy")
    assert (result.status, message in result.err, "hunter2" in result.err) == (2, True, False)


@pytest.mark.parametrize("command", ["deploy", "serve"])
def test_a_missing_configuration_points_to_init(opledger, command):
    result = opledger(command)
    assert (result.status, "opledger init" in result.err) == (2, True)


def test_a_configured_store_is_beside_the_configuration_and_an_option_beside_the_user(opledger, tmp_path):
    opledger("init", "etc")

    def store(*options):
        job = printed(opledger, "--config", "etc/opledger.yaml", *options)["local"]["work_pool"]["job_variables"]
        return job["env"]["OPLEDGER_DEPLOYED_STORE"]

    assert store() == str(tmp_path / "etc/opledger-store")
    assert store("--store", "mine") == str(tmp_path / "mine")


def test_a_cluster_overrides_only_the_patience_that_it_names(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("collect: {retries: 5}\nclusters: {a: {collect: {timeout: 1h}, work_pool: shared}, b: {}}")
    clusters = [target.cluster for target in Configuration.load(path).targets]
    seen = [(each.work_pool, each.collect.retries, each.collect.timeout) for each in clusters]
    assert seen == [("shared", 5, 3600), ("opledger-b", 5, 6 * 3600)]


def test_a_worker_without_the_configuration_says_how_to_give_it_one(monkeypatch, tmp_path):
    monkeypatch.delenv("OPLEDGER_CONFIG", raising=False)
    monkeypatch.setenv("OPLEDGER_DEPLOYED_CONFIG", str(tmp_path / "absent.yaml"))
    with pytest.raises(InputError, match=r"absent\.yaml; set its OPLEDGER_CONFIG"):
        Setup.from_environment()


def test_the_services_stay_on_loopback_and_send_no_telemetry():
    environment = service_environment()
    assert NO_TELEMETRY.items() <= environment.items()
    assert environment["PREFECT_SERVER_API_HOST"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("login", "status"), [(service_environment()["PREFECT_SERVER_API_AUTH_STRING"], 1), ("", 1), ("opledger:s3cret", 0)]
)
def test_the_server_unit_starts_only_with_a_password_of_its_own(login, status):
    (check,) = re.findall(r"ExecStartPre=(.*)", (SHIPPED / "opledger-server.service").read_text())
    command = shlex.split(check.replace("$$", "$"))
    assert subprocess.run(command, env={"PREFECT_SERVER_API_AUTH_STRING": login}).returncode == status
