"""A real S3 server on loopback: SeaweedFS. Import both fixtures into a conftest.py, and ask for `s3_store`."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from uuid import uuid4

import botocore.config
import botocore.exceptions
import botocore.session
import pytest

ACCESS_KEY, SECRET_KEY, BUCKET = "OPLEDGERTESTACCESS", "opledger-test-secret/0123456789", "stores"


def _environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def use_endpoint(monkeypatch, endpoint):
    """Replaces whatever AWS settings the developer has."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in _environment(endpoint).items():
        monkeypatch.setenv(name, value)


class S3Server:
    """`environment` is all that a client needs. After `stop`, `start` brings it back with its data and its address."""

    def __init__(self, directory):
        self._directory, self._process = directory, None
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        with ExitStack() as held:
            self._ports = {
                n: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for n in names
            }
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = _environment(self.endpoint)
        config = botocore.config.Config(retries={"total_max_attempts": 1}, proxies={})
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=config,
        )

    def new_store(self):
        return f"s3://{BUCKET}/{uuid4().hex[:8]}"

    def start(self):
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identities = [{"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}]
        (self._directory / "s3.json").write_text(json.dumps({"identities": identities}))
        options = self._ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "master.raftHashicorp": "true",
            "master.electionTimeout": "500ms",
            "volume.max": 32,
            "volume.minFreeSpace": "10MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        with (self._directory / "weed.log").open("a") as log:
            command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
            self._process = subprocess.Popen(command, cwd=self._directory, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket=BUCKET)
                # Small objects stay in the filer, so only a large one shows that the volumes are up.
                self.client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(100_000))
                return
            time.sleep(0.1)
        self.stop()
        pytest.fail(f"SeaweedFS did not start:\n{(self._directory / 'weed.log').read_text()[-3000:]}")

    def stop(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (`weed`) is not on PATH")
    server = S3Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def s3_store(s3_server, monkeypatch):
    """The URL of an empty store, with this process's environment set to reach it and no other server."""
    use_endpoint(monkeypatch, s3_server.endpoint)
    return s3_server.new_store()
