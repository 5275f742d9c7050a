"""Access to the S3 objects under a store's URL.

The libraries' errors are replaced with our own, because their messages may quote a secret.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit
from uuid import uuid4

import aiohttp
from aiobotocore.session import AioSession
from botocore import exceptions
from s3fs import S3FileSystem

from opledger.core.errors import InputError, OpledgerError
from opledger.storage.store import StoreUnreachable, WriteConflict

_Item = TypeVar("_Item")

# Timeouts are in seconds. botocore's own retries are off, because s3fs retries already.
_CONFIG = {"connect_timeout": 5, "read_timeout": 20, "retries": {"total_max_attempts": 1}}
# How many times s3fs tries a request before the error reaches us.
_ATTEMPTS = 3
# How many files are transferred at a time.
_TRANSFERS = 8
_NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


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
        try:
            # Without concurrency inside a file, a read is one request, and an object being replaced comes whole.
            self._fs = S3FileSystem(
                session=_session(os.environ),
                config_kwargs=_CONFIG,
                max_concurrency=1,
                use_listings_cache=False,
                skip_instance_cache=True,
            )
            self._fs.retries = _ATTEMPTS
            address = urlsplit(self._fs.s3.meta.endpoint_url)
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
        with self._explained():
            found = self._fs.find(self._root, prefix=prefix, detail=True)
        named = ((key.removeprefix(f"{self._root}/"), info) for key, info in found.items())
        return {
            name: Entry(info["ETag"].strip('"'), info["LastModified"].timestamp())
            for name, info in named
            if all(part and not part.startswith(".") for part in name.split("/"))
        }

    def read(self, name: str) -> bytes:
        with self._explained():
            return bytes(self._fs.cat_file(self._key(name)))

    def download(self, name: str, path: Path) -> None:
        with self._explained():
            self._fs.get_file(self._key(name), str(path))

    def upload(self, path: Path, name: str) -> None:
        with self._explained():
            self._fs.put_file(str(path), self._key(name))

    def write(self, name: str, content: bytes, **condition: str) -> str:
        """Writes an object and returns its new ETag."""
        with self._explained():
            answer = self._fs.pipe_file(self._key(name), content, **condition) or self._fs.info(self._key(name))
        return str(answer["ETag"]).strip('"')

    def swap(self, name: str, content: bytes, etag: str | None) -> str:
        """Writes an object by compare-and-swap, and returns its new ETag.

        Raises WriteConflict unless the object still has `etag` or, if that is None, does not exist yet.
        """
        try:
            return self.write(name, content, **({"IfMatch": f'"{etag}"'} if etag else {"mode": "create"}))
        except FileNotFoundError:
            raise WriteConflict(f"{self.url}/{name} was removed meanwhile") from None

    def copy(self, source: str, target: str) -> None:
        with self._explained():
            self._fs.cp_file(self._key(source), self._key(target))

    def remove(self, names: Iterable[str]) -> None:
        def one(name: str) -> None:
            with suppress(FileNotFoundError), self._explained():
                self._fs.rm_file(self._key(name))

        in_parallel(one, names)

    def require_conditional_writes(self) -> None:
        """Tests on a scratch object that the server enforces conditional writes, and raises InputError if not.

        Some servers accept the conditions and ignore them. There, publishers would overwrite each other unnoticed.
        """
        name = f"snapshots/.probe-{uuid4().hex}"
        first = self.write(name, b"first")
        try:
            outcomes = [self._swaps(name, etag) for etag in (None, "0" * 32, first)]
        finally:
            self.remove([name])
        if outcomes != [False, False, True]:
            raise self._unfit()

    def _swaps(self, name: str, etag: str | None) -> bool:
        with suppress(WriteConflict):
            return bool(self.swap(name, b"second", etag))
        return False

    def _unfit(self) -> InputError:
        return InputError(
            f"{self._server} does not honour conditional writes (If-Match and If-None-Match), "
            f"which keep two publishers apart; put {self.url} on a server that does"
        )

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}"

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
            return self._unreachable(code)
        return InputError(f"{self._server} refuses access to {self.url} ({code}); check {_KEYS}, and their rights")

    def _unreachable(self, cause: str) -> StoreUnreachable:
        return StoreUnreachable(f"{self.url} cannot be reached at {self._server} ({cause})")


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
