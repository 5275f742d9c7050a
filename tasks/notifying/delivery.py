"""Sending a message to Apprise URLs. The URLs hold secrets, so nothing here quotes one or lets Apprise log one."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pydantic import SecretStr

from opledger.core.errors import InputError
from opledger.core.finding import Finding

if TYPE_CHECKING:
    from apprise import Apprise

# Mail and plain webhooks take a message as data. A chat service finds mentions and links even in plain text.
_LITERAL_SCHEMES = re.compile(r"(json|xml|form|mailto)s?://", re.IGNORECASE)
# The places at which a zero-width space keeps `<!channel>`, `<at user_id="all">`, `@everyone` and `[a](b)` text.
_MARKUP = re.compile(r"(?<=[<@])(?=\S)|(?<=\])(?=\()")
# Apprise logs URLs, and its HTTP client their paths.
_LOGGERS = ("apprise", "urllib3")


def unusable(urls: Sequence[SecretStr]) -> list[Finding]:
    """An error for each URL that Apprise cannot read. Nothing is sent."""
    with _unlogged():
        return [_unreadable(index) for index, url in enumerate(urls) if not _service(url)]


def deliver(urls: Sequence[SecretStr], title: str, body: str) -> list[Finding]:
    """Sends the message to every URL, and returns an error for each that did not take it."""
    findings = []
    with _unlogged():
        for index, url in enumerate(urls):
            text = body if _LITERAL_SCHEMES.match(url.get_secret_value()) else _MARKUP.sub("\u200b", body)
            if not (service := _service(url)):
                findings.append(_unreadable(index))
            elif not service.notify(text, title, notify_type="warning", body_format="text"):
                message = "the service did not take the message; `apprise -vv --body test URL` shows why"
                findings.append(Finding("notify", "error", message, f"notify[{index}]"))
    return findings


def try_out(urls: Sequence[SecretStr], send: bool) -> list[Finding]:
    """What `opledger doctor` says of the URLs. With `send`, each gets a test message."""
    if not send:
        return unusable(urls)
    if not urls:
        raise InputError("--notify needs `notify: [URL, ...]` at the top of the file that --config names")
    failures = deliver(urls, "opledger: a test", f"`opledger doctor --notify` on {os.uname().nodename} reaches you.")
    return failures or [Finding("notify", "info", "every URL took the test message")]


def _service(url: SecretStr) -> "Apprise | None":
    from apprise import Apprise

    service = Apprise()
    return service if service.add([url.get_secret_value()]) else None


def _unreadable(index: int) -> Finding:
    message = "Apprise cannot use this URL; `apprise --details` lists each service's form"
    return Finding("notify", "error", message, f"notify[{index}]")


@contextmanager
def _unlogged() -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
