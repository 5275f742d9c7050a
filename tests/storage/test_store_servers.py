"""S3 servers that differ from Amazon's, as a small server on loopback that answers as their users report."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from runs import add, run_options
from s3_server import use_endpoint

from opledger.core.errors import InputError
from opledger.storage.remote import bucket
from opledger.storage.remote.bucket import Bucket
from opledger.storage.store import StoreUnreachable, WriteConflict

URL = "s3://stores/a"


def etag(content):
    return hashlib.md5(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """The server's `conditions` is how it spells an ETag in If-Match, or None if it ignores conditions.

    Its `failures` are the statuses of its next answers.
    """

    protocol_version = "HTTP/1.1"

    def answer(self, status, body=b"", tag=""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "ETag": f'"{tag}"'}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def refuse(self, status, code):
        self.answer(status, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode())

    def serve(self):
        server, (_, _, path, query, _) = self.server, urlsplit(self.path)
        key, body = path.removeprefix("/stores/"), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.failures:
            return self.refuse(server.failures.pop(0), "InternalError")
        if "list-type" in query:
            entries = (
                f"<Contents><Key>{name}</Key><ETag>{etag(content)}</ETag><Size>{len(content)}</Size>"
                "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
                for name, content in server.objects.items()
                if name.startswith(parse_qs(query).get("prefix", [""])[0])
            )
            return self.answer(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())
        if self.command == "PUT":
            return self.put(key, body)
        if key not in server.objects:
            return self.refuse(404, "NoSuchKey")
        content = server.objects.pop(key) if self.command == "DELETE" else server.objects[key]
        self.answer(*((204,) if self.command == "DELETE" else (200, content, etag(content))))

    def put(self, key, body):
        objects, spelling, wanted = self.server.objects, self.server.conditions, self.headers.get("If-Match")
        if any("checksum" in name.lower() for name in self.headers):
            return self.refuse(400, "XAmzContentSHA256Mismatch")
        stale = spelling and wanted and (key not in objects or wanted != spelling.format(etag(objects[key])))
        if stale or (spelling and self.headers.get("If-None-Match") and key in objects):
            return self.refuse(412, "PreconditionFailed")
        objects[key] = body
        self.answer(200, tag=etag(body))

    do_GET = do_HEAD = do_PUT = do_DELETE = serve

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.failures, server.conditions = {}, [], '"{}"'
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        use_endpoint(monkeypatch, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(bucket, "_BUSY_WAITS_S", (0, 0, 0))
        yield server
        server.shutdown()


def assert_swaps_keep_writers_apart(store):
    first = store.swap("head", b"1", None)
    second = store.swap("head", b"2", first)
    for stale in (None, first):
        with pytest.raises(WriteConflict):
            store.swap("head", b"3", stale)
    assert (store.read("head"), store.list("")["head"].etag) == (b"2", second)


@pytest.mark.parametrize("spelling", ['"{}"', "{}"])
def test_an_etag_is_spelled_as_the_server_wants_and_uploads_have_no_checksum(server, spelling):
    server.conditions = spelling
    assert_swaps_keep_writers_apart(Bucket(URL))


def test_the_users_own_setting_for_checksums_is_kept(server, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    with pytest.raises(InputError, match="XAmzContentSHA256Mismatch"):
        Bucket(URL).write("a", b"1")


def test_a_server_without_conditions_is_refused_before_anything_is_measured(server, prefect, opledger, tmp_path):
    server.conditions = None
    result = opledger("run", *run_options(tmp_path, [add(1)]), "--store", URL)
    assert (result.status, server.objects) == (2, {})
    assert "OPLEDGER_S3_SINGLE_PUBLISHER=1" in result.json["error"]


def test_a_single_publisher_needs_no_conditions_and_still_notices_another_writer(server, monkeypatch):
    server.conditions = None
    monkeypatch.setenv("OPLEDGER_S3_SINGLE_PUBLISHER", "1")
    assert_swaps_keep_writers_apart(Bucket(URL))


def test_a_passing_error_of_the_server_is_outlasted_and_a_lasting_one_is_an_outage(server):
    store = Bucket(URL)
    server.failures = [500, 502, 503]
    store.write("a", b"1")
    assert server.objects == {"a/a": b"1"}
    server.failures = [503] * 99
    with pytest.raises(StoreUnreachable):
        store.read("a")


@pytest.mark.parametrize(
    ("endpoint", "address"),
    [
        ("https://obs.cn-north-4.myhuaweicloud.com", "https://stores.obs.cn-north-4.myhuaweicloud.com/a/head?"),
        ("https://s3.example.org", "https://s3.example.org/stores/a/head?"),
    ],
)
def test_obs_gets_the_bucket_in_the_host_name(monkeypatch, endpoint, address):
    use_endpoint(monkeypatch, endpoint)
    # Signing an address sends nothing.
    assert Bucket(URL)._fs.url("stores/a/head").startswith(address)
