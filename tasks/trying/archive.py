"""The archive for a bug report: a deep doctor's report, its workers' logs and one small capture, without secrets."""

import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opledger.core.method import SECRET_NAME
from opledger.storage.files import replacing
from opledger.tasks.config import ClusterConfig

# A larger capture is left out.
_CAPTURE_BYTES = 20 * 2**20
# A shorter value is no secret, and would blank out numbers.
_SHORTEST_SECRET = 6
_NAME = rf"(?:{SECRET_NAME.pattern})[\w-]{{0,60}}"
_VALUE = r"""[^\s"'\\\0]+"""
# What may be a secret wherever it is printed: a value so named, a bearer token, and a URL's login and query.
_SPELLED = [
    re.compile(pattern.encode(), re.IGNORECASE)
    for pattern in (
        rf"""{_NAME}\\?["']?[ \t]*[=:][ \t]*\\?["']?(?:(?:Bearer|Basic) )?({_VALUE})""",
        rf"Bearer ({_VALUE})",
        r"""://([^\s/"'\0]+)@""",
        rf"""://[^\s?"']{{1,200}}\?({_VALUE})""",
    )
]
# A secret that a command sets, as in `env A_KEY=x`, `--env=A_KEY=x` or `sh -c 'export A_KEY="x y"; ...'`.
_ASSIGNED = re.compile(rf"""{_NAME}=(?:"([^"]*)"|'([^']*)'|([^\s;&]+))""", re.IGNORECASE)


def write_archive(
    path: Path, report: Mapping[str, Any], runs: Sequence[tuple[ClusterConfig, Path | None]]
) -> dict[str, int]:
    """Writes a zip file, and returns the size in bytes of each file in it. Each cluster comes with its trial run."""
    files = {"report.json": json.dumps(report, indent=1).encode()}
    for number, (target, run) in enumerate(runs, 1):
        folder = f"{target.name}-{number}" if runs[1:] else target.name
        # `env`, `prefix` and `ssh` may hold anything, so they stay out.
        settings = target.cluster.model_dump_json(include={"stack", "engine", "device", "devices", "grid", "measure"})
        files[f"{folder}/settings.json"] = settings.encode()
        files |= {f"{folder}/{each.relative_to(run)}": each.read_bytes() for each in _evidence(run)} if run else {}
    secrets = sorted({secret for target, _ in runs for secret in _secrets(target)}, key=len, reverse=True)
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, _without(secrets, content))
    return {name: len(content) for name, content in files.items()}


def _evidence(run: Path) -> Iterator[Path]:
    yield from (each for each in (run / "manifest.json", run / "findings.json") if each.exists())
    yield from sorted(run.glob("logs/*/*.log"))
    captures = ([each for each in sorted(rank.rglob("*")) if each.is_file()] for rank in run.glob("captures/*/rank0"))
    sized = ((sum(each.stat().st_size for each in files), files) for files in captures if files)
    size, smallest = min(sized, default=(0, []))
    yield from smallest if size <= _CAPTURE_BYTES else ()


def _secrets(target: ClusterConfig) -> Iterator[bytes]:
    words = (*(target.cluster.prefix or ()), *target.cluster.ssh)
    variables = [*os.environ.items(), *target.cluster.env.items(), *(word.partition("=")[::2] for word in words)]
    values = [value for name, value in variables if SECRET_NAME.search(name.upper())]
    values += ("".join(spellings) for word in words for spellings in _ASSIGNED.findall(word))
    return (os.fsencode(value) for value in values if len(value) >= _SHORTEST_SECRET)


def _without(secrets: Sequence[bytes], content: bytes) -> bytes:
    """Each secret becomes as many asterisks, so that a capture's binary files stay readable."""
    for secret in secrets:
        content = content.replace(secret, b"*" * len(secret))
    blanked = bytearray(content)
    for start, end in (found.span(1) for pattern in _SPELLED for found in pattern.finditer(content)):
        blanked[start:end] = b"*" * (end - start)
    return bytes(blanked)
