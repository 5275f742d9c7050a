"""docs/tutorial.md, followed block by block.

A `sh` block is run, a line at a time. Any other block is added to the last file that the text before it names.
"""

import os
import re
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from prefect_site import free_port
from typer.main import get_command

from opledger.cli.main import app
from opledger.simulators.common.model_config import ModelConfig
from opledger.tasks.nightly.setup import Setup

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text(encoding="utf-8")
# The address in the page's `notify`.
WEBHOOK = "127.0.0.1:8000"


def follow(page, directory):
    """Writes the page's files into `directory`, and yields each command when the reader would come to it."""
    for text, language, block in re.findall(r"(?s)(.*?)```(\w*)\n(.*?)```", page):
        if language == "sh":
            yield from block.splitlines()
        else:
            path = directory / re.findall(r"`([\w/]+\.(?:json|yaml))`", text)[-1]
            path.parent.mkdir(exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(block)


def test_each_command_parses_and_the_files_load(tmp_path):
    commands, names = get_command(app).commands, []
    for line in follow(PAGE, tmp_path):
        program, name, *arguments = shlex.split(line.partition(" | ")[0], comments=True)
        if program == "opledger":
            commands[name].make_context(name, arguments)
            config = Setup.load(tmp_path / "opledger.yaml").configuration.config
            names.append(name)

    assert {"run", "validate", "serve"} <= set(names)
    assert ModelConfig.read(tmp_path / config.workloads["tiny"].model)
    assert config.nightly.cron
    assert [WEBHOOK in url.get_secret_value() for url in config.notify] == [True]


@pytest.fixture
def user(tmp_path):
    """The environment of a user whose home has the two programs where the page asks for them."""
    needed = ("OPLEDGER_TENSORCAST", "OPLEDGER_TENSORCAST_PYTHON", "OPLEDGER_TEST_ENGINE_PYTHON")
    if missing := [name for name in needed if not os.environ.get(name)]:
        pytest.skip(f"the tutorial needs the real TensorCast and vLLM; set {' and '.join(missing)}")
    checkout, *pythons = (Path(os.environ[name]).absolute() for name in needed)
    home = tmp_path / "home"
    for name, python in zip(("msmodeling/.venv/bin/python", "vllm/bin/python"), pythons, strict=True):
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(f'#!/bin/sh\nexec {shlex.quote(str(python))} "$@"\n')
        (home / name).chmod(0o755)
    for path in checkout.glob("[!.]*"):
        (home / "msmodeling" / path.name).symlink_to(path)
    theirs = ("PREFECT_", "OPLEDGER_TENSORCAST", "XDG_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return environment | {"HOME": str(home), "PATH": path, "HF_HUB_OFFLINE": "1"}


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.messages.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.messages = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.simulator
def test_it_leads_from_a_config_json_to_the_best_layout_its_error_and_a_schedule(user, webhook, tmp_path):
    (directory := tmp_path / "empty").mkdir()
    options, printed = {"cwd": directory, "env": user, "stdout": subprocess.PIPE, "text": True}, {}
    for line in follow(PAGE.replace(WEBHOOK, f"127.0.0.1:{webhook.server_port}"), directory):
        name = line.split()[line.startswith("opledger")]
        if name == "serve":
            with subprocess.Popen(["bash", "-c", f"exec {line} --port {free_port()}"], **options) as done:
                printed[name] = done.stdout.readline()
                done.terminate()
        else:
            done = subprocess.run(["bash", "-o", "pipefail", "-c", line], **options)
            printed[name] = done.stdout
        print(f"$ {line}\n{printed[name]}")
        # Whether the engine's time is within the tolerance depends on the machine.
        assert done.returncode in ((0, 1) if name == "validate" else (0,))

    assert re.search(r"audit of \d+ steps in TensorCast: [1-9][\d.]*% measured", printed["run"])
    assert re.search(r"Best Throughput: \d.*\| TP=[12] ", printed["grep"], re.DOTALL)
    assert re.search(r"error: mean \d", printed["validate"])
    assert "tiny" in (directory / "report.html").read_text(encoding="utf-8")
    assert len(webhook.messages) == 1
    assert printed["serve"] == "schedule: 0 1 * * * (UTC)\n"
