import os
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from s3_server import BUCKET, s3_server, s3_store  # noqa: F401

from opledger.storage.location import store_at
from opledger.storage.remote import bucket


@pytest.fixture
def store(tmp_path):
    return store_at(tmp_path / "store")


@pytest.fixture
def machine(s3_store, monkeypatch, tmp_path):  # noqa: F811
    """Opens the shared store as the named machine would. Command lines then run as that machine too."""

    def open_on(name):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "machines" / name))
        return store_at(s3_store)

    return open_on


class Objects:
    """A store's objects as any other S3 client sees them."""

    def __init__(self, client, url):
        self._client, self._prefix = client, url.rpartition("/")[2]

    def under(self, folder):
        prefix = f"{self._prefix}/{folder}/"
        keys = [each["Key"] for each in self._client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])]
        return {
            Path(key.removeprefix(prefix)): self._client.get_object(Bucket=BUCKET, Key=key)["Body"].read()
            for key in keys
            if not key.endswith("/")
        }

    def put(self, name, content):
        self._client.put_object(Bucket=BUCKET, Key=f"{self._prefix}/{name}", Body=content)

    def remove(self, name):
        self._client.delete_object(Bucket=BUCKET, Key=f"{self._prefix}/{name}")


@pytest.fixture
def objects(s3_server, s3_store):  # noqa: F811
    return Objects(s3_server.client, s3_store)


class Cable:
    """A relay to a loopback port that can be unplugged, which is much quicker than restarting the server."""

    def __init__(self, port):
        self.plugged, self._target, self._open = True, ("127.0.0.1", port), []
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def unplug(self):
        self.plugged = False
        for end in list(self._open):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while near := self.listener.accept()[0]:
                if not self.plugged:
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                self._open += [near, far]
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    @staticmethod
    def _pass_on(source, sink):
        with suppress(OSError), source:
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def cable(s3_server, s3_store, monkeypatch):  # noqa: F811
    relay = Cable(s3_server.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.listener.getsockname()[1]}")
    monkeypatch.setattr(bucket, "_ATTEMPTS", 1)
    yield relay
    relay.unplug()
    relay.listener.shutdown(socket.SHUT_RDWR)
    relay.listener.close()


class SmallDisk:
    def __init__(self, path):
        self.path = path

    def fill(self, leaving=0):
        with suppress(OSError), (self.path / "filler").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        os.truncate(self.path / "filler", (self.path / "filler").stat().st_size - leaving)

    def free(self):
        (self.path / "filler").unlink()


@pytest.fixture
def disk(tmp_path):
    """A real filesystem of 4 MiB. A child mounts it in its own namespace, so it needs no root and leaves no trace."""
    mount = tmp_path / "disk"
    mount.mkdir()
    script = 'unshare -rm sh -c \'mount -t tmpfs -o size=4m tmpfs "$0" && echo $$ && read _\' "$0"'
    with subprocess.Popen(["sh", "-c", script, mount], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (pid := holder.stdout.readline()):
            pytest.skip("this system does not let a user mount a tmpfs with `unshare`")
        yield SmallDisk(Path(f"/proc/{int(pid)}/root{mount}"))
