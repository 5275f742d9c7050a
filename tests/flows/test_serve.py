import os
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
from prefect_site import Api, eventually, free_port
from processes import living
from runs import COMMAND


@pytest.fixture
def home(opledger, monkeypatch, tmp_path):
    opledger("init")
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    return tmp_path / "prefect/opledger-serve"


def test_a_port_in_use_is_refused(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [*COMMAND, "serve", "--port", str(taken.getsockname()[1])]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "--port" in done.stderr) == (2, True)


@pytest.mark.services
def test_one_command_serves_the_schedule_behind_a_password_and_leaves_no_process(home):
    port = free_port()
    # As a script's background job would be, it is started with SIGINT ignored.
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "-", *COMMAND, "serve", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serve:
        try:
            assert serve.stdout.readline() == "schedule: 0 1 * * * (UTC)\n"
            api = Api(port, (home / "password").read_text().strip())
            pools = ("opledger", "opledger-local")
            eventually(lambda: all(api.post(f"/work_pools/{pool}/workers/filter") for pool in pools), "the workers")
            assert eventually(lambda: api.post("/flow_runs/filter"), "a scheduled night")[0]["auto_scheduled"]
            assert api.http.post("/flow_runs/filter", auth=None).status_code == 401
            processes = psutil.Process(serve.pid).children(recursive=True)
            sockets = (each for process in processes for each in process.net_connections())
            assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        finally:
            serve.terminate()
    assert (serve.returncode, living(processes)) == (0, [])
    assert (home / "password").stat().st_mode & 0o077 == 0


@pytest.mark.skipif(bool(os.environ.get("OPLEDGER_TEST_PREFECT_URL")), reason="the embedded server is not in use")
def test_the_embedded_server_refuses_other_local_users(prefect):
    assert httpx.post(f"{prefect}/flow_runs/filter").status_code == 401


def test_serve_keeps_to_its_own_database_and_sends_nothing_to_a_proxy(tmp_path):
    program = """
import pathlib, urllib.request
from opledger.flows.serve import Services
Services(pathlib.Path("home").absolute(), 1)
from prefect.settings import get_current_settings
print(get_current_settings().server.database.connection_url.get_secret_value())
print(*map(urllib.request.proxy_bypass, ("127.0.0.1", "inner", "outer")))
"""
    theirs = dict.fromkeys(
        ("PREFECT_SERVER_DATABASE_CONNECTION_URL", "PREFECT_API_DATABASE_CONNECTION_URL"),
        "sqlite+aiosqlite:///theirs.db",
    )
    env = os.environ | theirs | {"http_proxy": "http://127.0.0.1:1", "no_proxy": "inner", "NO_PROXY": ""}
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"sqlite+aiosqlite:///{tmp_path}/home/prefect.db", "True True False"]
