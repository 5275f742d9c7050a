"""Opening a store from its location, which is a directory or an S3 URL."""

import re
from pathlib import Path

from opledger.core.errors import InputError
from opledger.documents.paths import user_path
from opledger.storage.store import Store

_S3_URL = re.compile(r"s3://[\w.-]{3,255}(/(?!\.\.?(/|$))[\w.+=, -]+)*")


def store_at(location: str | Path) -> Store:
    checked = checked_location(location)
    if is_url(checked):
        from opledger.storage.remote.shared_store import SharedStore

        return SharedStore(checked)
    root = Path(checked)
    if root.exists() and not root.is_dir():
        raise InputError(f"--store {location} is a file; name a directory")
    return Store(root)


def checked_location(location: str | Path) -> str:
    """Validates a store's location, and returns it as an absolute directory or a URL that is safe to log.

    The errors do not quote a refused URL, because it may hold a secret.
    """
    if not (text := str(location)):
        raise InputError("the store's location is empty; name a directory or s3://BUCKET/PREFIX")
    # pathlib turns s3://bucket into s3:/bucket, which must not become a directory.
    if "://" not in text and not text.lower().startswith("s3:"):
        return str(user_path(text).absolute())
    if re.search(r"[@?#]|://.*:", text):
        raise InputError(
            "a store's URL must not hold credentials, options or a server's address; "
            "set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL instead"
        )
    if not _S3_URL.fullmatch(text.rstrip("/")):
        raise InputError("a store is a directory or s3://BUCKET/PREFIX, with letters, digits and _ . + - in its names")
    return text.rstrip("/")


def is_url(location: str) -> bool:
    """Whether a location that `checked_location` returned is in S3."""
    return location.startswith("s3://")
