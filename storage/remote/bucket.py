"""Access to the S3 objects under a store's URL.

The libraries' errors are replaced with our own, because their messages may quote a secret.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from uuid import uuid4

import aiohttp
from aiobotocore.session import AioSession
from botocore import exceptions
from s3fs import S3FileSystem

from opledger.core.errors import InputError, OpledgerError
from opledger.storage.store import StoreUnreachable, WriteConflict

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# The variable by which a user promises that one machine alone publishes, for a server without conditional writes.
_SINGLE_PUBLISHER = "OPLEDGER_S3_SINGLE_PUBLISHER"

# Timeouts are in seconds. botocore's own retries are off, because s3fs retries already.
_CONFIG = {"connect_timeout": 5, "read_timeout": 20, "retries": {"total_max_attempts": 1}}
# How many times s3fs tries a request before the error reaches us.
_ATTEMPTS = 3
# s3fs does not repeat a request that gets one of these answers, so that is done here, after each of these seconds.
_BUSY_STATUSES, _BUSY_WAITS_S = (500, 502, 503, 504), (0.2, 0.6, 1.8)
# Huawei's OBS wants the bucket in the host name.
_OBS = re.compile(r"obs\.[\w.-]+\.myhuaweicloud\.\w+")
# The ways to spell an ETag in If-Match. HTTP has the quotes, and some Ceph gateways accept it only without.
_ETAG_FORMS = ('"{}"', "{}")
# How many files are transferred at a time.
_TRANSFERS = 8
_NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class _Busy(StoreUnreachable):
    """The server answered with an error of its own, which the same request may not get again."""


@dataclass(frozen=True)
class Entry:
    etag: str
    modified_at: float


class Bucket:
    """The objects of one store, by names relative to its URL. Reading a missing one raises FileNotFoundError."""

    def __init__(self, url: str) -> None:
        self.url, self._root, self._server = url, url.removeprefix("s3://"), "its server"
        # Their debug lines hold signed requests and session tokens.
        for library in ("botocore", "aiobotocore", "s3fs"):
            logging.getLogger(library).setLevel(logging.WARNING)
        self._alone = os.environ.get(_SINGLE_PUBLISHER, "").strip().lower() in ("1", "true", "yes")
        self._etag_form, self._probing = "", threading.Lock()
        try:
            self._fs = _file_system()
            address, chosen = urlsplit(self._fs.s3.meta.endpoint_url), self._fs.s3.meta.config.s3 or {}
            if _OBS.fullmatch(address.hostname or "") and "addressing_style" not in chosen:
                self._fs = _file_system(s3={"addressing_style": "virtual"})
        except (exceptions.BotoCoreError, ValueError) as error:
            raise InputError(
                f"the S3 settings for {url} are not usable ({type(error).__name__}); "
                f"check AWS_ENDPOINT_URL, which starts with https:// or http://, and {_KEYS}"
            ) from None
        self._server = address.netloc.rpartition("@")[2]
        self.identity = f"{self._server}{address.path.rstrip('/')}/{self._root}"

    def list(self, prefix: str) -> dict[str, Entry]:
        """Lists the objects whose names start with `prefix`.

        Folder markers and names with a part that starts with a dot are left out. That excludes `..`, so the names are
        safe to use as local paths.
        """
        found = self._request(self._fs.find, self._root, prefix=prefix, detail=True)
        named = ((key.removeprefix(f"{self._root}/"), info) for key, info in found.items())
        return {
            name: Entry(info["ETag"].strip('"'), info["LastModified"].timestamp())
            for name, info in named
            if all(part and not part.startswith(".") for part in name.split("/"))
        }

    def read(self, name: str) -> bytes:
        return bytes(self._request(self._fs.cat_file, self._key(name)))

    def download(self, name: str, path: Path) -> None:
        self._request(self._fs.get_file, self._key(name), str(path))

    def upload(self, path: Path, name: str) -> None:
        self._request(self._fs.put_file, str(path), self._key(name))

    def write(self, name: str, content: bytes, **condition: str) -> str:
        """Writes an object and returns its new ETag."""
        key = self._key(name)
        answer = self._request(self._fs.pipe_file, key, content, **condition) or self._request(self._fs.info, key)
        return str(answer["ETag"]).strip('"')

    def swap(self, name: str, content: bytes, etag: str | None) -> str:
        """Writes an object by compare-and-swap, and returns its new ETag.

        Raises WriteConflict unless the object still has `etag` or, if that is None, does not exist yet. A single
        publisher looks first and then writes, which notices every other writer but a simultaneous one.
        """
        if self._alone:
            entry = self.list(name).get(name)
            if (entry and entry.etag) != etag:
                raise WriteConflict(f"another machine has changed {self.url}/{name}")
            return self.write(name, content)
        self.require_conditional_writes()
        return self._write_if(name, content, etag and self._etag_form.format(etag))

    def _write_if(self, name: str, content: bytes, etag: str | None) -> str:
        try:
            return self.write(name, content, **({"IfMatch": etag} if etag else {"mode": "create"}))
        except FileNotFoundError:
            raise WriteConflict(f"{self.url}/{name} was removed meanwhile") from None

    def copy(self, source: str, target: str) -> None:
        self._request(self._fs.cp_file, self._key(source), self._key(target))

    def remove(self, names: Iterable[str]) -> None:
        def one(name: str) -> None:
            with suppress(FileNotFoundError):
                self._request(self._fs.rm_file, self._key(name))

        in_parallel(one, names)

    def require_conditional_writes(self) -> None:
        """Tests once, on a scratch object, that the server enforces conditional writes, and raises InputError if not.

        Some servers accept the conditions and ignore them. There, publishers would overwrite each other unnoticed.
        """
        with self._probing:
            if not (self._alone or self._etag_form):
                self._etag_form = next(filter(self._honours, _ETAG_FORMS), "")
                if not self._etag_form:
                    raise self._unfit()

    def _honours(self, form: str) -> bool:
        def accepts(etag: str | None) -> bool:
            with suppress(WriteConflict):
                return bool(self._write_if(name, b"second", etag and form.format(etag)))
            return False

        first = self.write(name := f"snapshots/.probe-{uuid4().hex}", b"first")
        try:
            return [accepts(etag) for etag in (None, "0" * 32, first)] == [False, False, True]
        finally:
            self.remove([name])

    def _unfit(self) -> InputError:
        return InputError(
            f"{self._server} does not honour conditional writes (If-Match and If-None-Match), "
            f"which keep two publishers apart; put {self.url} on a server that does, "
            f"or publish from one machine alone and set {_SINGLE_PUBLISHER}=1 on all"
        )

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _request(self, function: Callable[..., _Result], *arguments: Any, **options: Any) -> _Result:
        for wait_s in _BUSY_WAITS_S:
            with suppress(_Busy), self._explained():
                return function(*arguments, **options)
            time.sleep(wait_s)
        with self._explained():
            return function(*arguments, **options)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (*_NETWORK_ERRORS, aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            raise self._unreachable(type(error).__name__) from None
        except exceptions.NoCredentialsError:
            raise InputError(f"there are no credentials for {self.url}; set {_KEYS}") from None
        except exceptions.BotoCoreError as error:
            raise InputError(f"{self.url} cannot be used ({type(error).__name__}); check {_KEYS}") from None
        except (exceptions.ClientError, OSError) as error:
            # s3fs turns a server's answer into an OSError. Any other OSError is about this machine's disk.
            answer = error if isinstance(error, exceptions.ClientError) else error.__cause__
            if not isinstance(answer, exceptions.ClientError):
                raise
            status = answer.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            raise self._refusal(status, answer.response["Error"].get("Code") or str(status)) from None

    def _refusal(self, status: int, code: str) -> OpledgerError | OSError:
        if code == "NoSuchBucket":
            return InputError(f"{self._server} has no bucket {self._root.partition('/')[0]}; create it first")
        if status == 404:
            return FileNotFoundError(f"{self.url} lacks an object that it had a moment ago; try again")
        if status in (409, 412):
            return WriteConflict(f"other machines keep changing {self.url}; try again")
        if status == 501:
            return self._unfit()
        if status >= 500 or status in (408, 429) or code == "RequestTimeout":
            return self._unreachable(code, _Busy if status in _BUSY_STATUSES else StoreUnreachable)
        return InputError(f"{self._server} refuses access to {self.url} ({code}); check {_KEYS}, and their rights")

    def _unreachable(self, cause: str, kind: type[StoreUnreachable] = StoreUnreachable) -> StoreUnreachable:
        return kind(f"{self.url} cannot be reached at {self._server} ({cause})")


def _file_system(**config: Any) -> Any:
    session = _session(os.environ)
    # By default botocore adds a checksum to every upload, which OBS and others reject. The user's setting still wins.
    for name in ("request_checksum_calculation", "response_checksum_validation"):
        if f"AWS_{name.upper()}" not in os.environ and name not in session.get_scoped_config():
            session.set_config_variable(name, "when_required")
    # Without concurrency inside a file, a read is one request, and an object being replaced comes whole.
    options = {"max_concurrency": 1, "use_listings_cache": False, "skip_instance_cache": True}
    file_system = S3FileSystem(session=session, config_kwargs=_CONFIG | config, **options)
    file_system.retries = _ATTEMPTS
    return file_system


def _session(environment: Mapping[str, str]) -> AioSession:
    """A session that does not ask the EC2 metadata service for credentials, unless the environment opts in.

    By default botocore asks it whenever it finds no other credentials, even on a machine outside the cloud.
    """
    session = AioSession()
    if environment.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    return session


def in_parallel(transfer: Callable[[_Item], object], items: Iterable[_Item]) -> None:
    """Calls `transfer` on each item in a thread pool. A failure cancels the transfers that have not begun."""
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(transfer, items))
