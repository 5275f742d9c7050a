"""A production setup on loopback: PostgreSQL, a Prefect server with a password, and workers that share no disk."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path

import httpx
import psutil
import pytest
from processes import living

PASSWORD = "opledger:test-password-7f3a"
PREFECT = [sys.executable, "-m", "prefect"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(condition, what, seconds=400):
    """Asks seldom, since each question costs the server time that the runs need."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what} after {seconds} s"
        time.sleep(1)
    return value


def service_environment():
    lines = files("opledger.deployments").joinpath("prefect.env").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))


@contextmanager
def postgresql():
    """Yields the URL of an empty database, on a Unix socket alone."""
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed under /usr/lib/postgresql")
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="opledger-postgresql-") as directory:
        if user:
            shutil.chown(directory, user)

        quiet = {"user": user, "cwd": directory, "stdout": subprocess.DEVNULL}
        options = ["--username=opledger", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run([initdb, "data", *options], check=True, **quiet)
        options = ["-k", directory, "-c", "listen_addresses=", "-c", "fsync=off"]
        # Not through pg_ctl, whose server would outlive an interrupted test run.
        with subprocess.Popen([initdb.with_name("postgres"), "-D", "data", *options], **quiet) as server:
            try:
                ready = [initdb.with_name("pg_isready"), "--host", directory, "--username=opledger", "-d", "postgres"]
                eventually(lambda: subprocess.run(ready, **quiet).returncode == 0, "PostgreSQL")
                yield f"postgresql+asyncpg://opledger@/postgres?host={directory}"
            finally:
                server.send_signal(signal.SIGQUIT)


class Api:
    def __init__(self, port, password):
        self.url = f"http://127.0.0.1:{port}/api"
        self.http = httpx.Client(base_url=self.url, auth=tuple(password.split(":")), timeout=120, trust_env=False)

    def get(self, path):
        return self._ask("GET", path)

    def post(self, path, **body):
        return self._ask("POST", path, json=body)

    def _ask(self, method, path, **content):
        """Asks again, as Prefect's client does, while a server on SQLite says that it is busy."""

        def answer():
            response = self.http.request(method, path, **content)
            return response.status_code != 503 and response

        return eventually(answer, f"an answer to {path}").raise_for_status().json()

    def answers(self):
        with suppress(httpx.TransportError):
            return self.http.get("/hello").is_success

    def deployment(self, name):
        return self.get(f"/deployments/name/{name}")

    def trigger(self, **parameters):
        deployment = self.deployment("opledger-nightly/manual")["id"]
        return self.post(f"/deployments/{deployment}/create_flow_run", parameters=parameters)

    def runs(self, name):
        """A deployment's runs that are past their schedule, oldest first."""
        wanted = {
            "deployment_id": {"any_": [self.deployment(name)["id"]]},
            "state": {"type": {"not_any_": ["SCHEDULED"]}},
        }
        return self.post("/flow_runs/filter", flow_runs=wanted, sort="EXPECTED_START_TIME_ASC")

    def children(self, run, cluster):
        wanted = {"parent_flow_run_id": {"any_": [run["id"]]}}
        runs = self.post("/flow_runs/filter", flow_runs=wanted, sort="EXPECTED_START_TIME_ASC")
        return [each for each in runs if each["parameters"]["cluster"] == cluster]

    def ending(self, run):
        def final():
            state = self.get(f"/flow_runs/{run['id']}")["state"]
            return state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and state

        return eventually(final, f"the end of {run['name']}")

    def artifacts(self, run):
        found = self.post("/artifacts/filter", artifacts={"flow_run_id": {"any_": [run["id"]]}})
        return {each["key"]: each["data"] for each in found}

    def event(self, run):
        wanted = {"resource": {"id": [f"opledger.night.{run['id']}"]}}
        return eventually(lambda: self.post("/events/filter", filter=wanted)["events"], "the night's event")[0]

    def logs(self, run):
        return [each["message"] for each in self.post("/logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}})]


class Site(Api):
    """Its settings are those of deployments/prefect.env, with shorter waits."""

    def __init__(self, directory, database, store_environment):
        port = free_port()
        super().__init__(port, PASSWORD)
        self.directory, self.processes = directory, {}
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "PREF"))}
        self.environment |= service_environment() | store_environment
        self.environment |= {
            "PREFECT_API_URL": self.url,
            "PREFECT_API_AUTH_STRING": PASSWORD,
            "PREFECT_SERVER_API_AUTH_STRING": PASSWORD,
            "PREFECT_SERVER_API_PORT": str(port),
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": database,
            "PREFECT_SERVER_UI_ENABLED": "false",
            "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
            "PREFECT_SERVER_SERVICES_SCHEDULER_MAX_RUNS": "8",
            "PREFECT_WORKER_QUERY_SECONDS": "1",
            "PREFECT_WORKER_PREFETCH_SECONDS": "0",
        }

    def machine(self, name):
        """The environment of a machine that shares nothing with the others."""
        home = self.directory / name
        home.mkdir(exist_ok=True)
        own = {"PREFECT_HOME": "prefect", "XDG_STATE_HOME": "state", "OPLEDGER_LOCK_DIR": "locks", "TMPDIR": ""}
        return self.environment | {key: str(home / value) for key, value in own.items()}

    def call(self, *command):
        done = subprocess.run(command, env=self.machine("desk"), cwd=self.directory, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, name):
        """Starts the server, or the worker of a pool, unless it runs."""
        if name in self.processes and self.processes[name].poll() is None:
            return
        worker = ["worker", "start", "--type", "process", "--pool", name, "--no-create-pool-if-not-found"]
        with (self.directory / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [*PREFECT, *(["server", "start"] if name == "server" else worker)],
                env=self.machine(name), cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            )  # fmt: skip
        if name == "server":
            eventually(lambda: self.processes[name].poll() is not None or self.answers(), "the server")
            assert self.answers(), (self.directory / "server.log").read_text()

    def offspring(self, name):
        return psutil.Process(self.processes[name].pid).children(recursive=True)

    def kill(self, name, with_offspring=True):
        if self.processes[name].poll() is None:
            others = self.offspring(name) if with_offspring else []
            # Stopped first, none of them can report another's death.
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in [psutil.Process(self.processes[name].pid), *others]:
                    with suppress(psutil.NoSuchProcess):
                        action(process)
            self.processes[name].wait()
            eventually(lambda: not living(others), f"the end of {name}")
