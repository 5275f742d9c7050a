"""The worker as one zip archive, which runs in any interpreter that has torch."""

import io
import zipfile
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path

from opledger.collectors.operators.catalogue import load_plugin

_PACKAGES = ("core", "collectors.devices", "collectors.engines", "collectors.operators", "collectors.worker")

_MAIN = """\
import sys
from pathlib import Path

if len(sys.argv) > 1:
    from opledger.collectors.worker.main import work
    work(Path(sys.argv[1]))
else:
    from opledger.collectors.worker.agent import HostAgent
    HostAgent(Path(__file__).parent).serve()
"""

# The module through which the worker loads a plugin. It lists the plugin's kernel types, so that on a host where the
# plugin cannot be imported, exactly those kernels fail.
_PLUGIN = """\
from opledger.collectors.operators.catalogue import declarations_on_host
globals().update(declarations_on_host({module!r}, {kernel_types!r}))
"""

# The program that a host is started with, as `python -c BOOTSTRAP SIZE`. It saves the first SIZE bytes of stdin as the
# archive and runs that as the agent, which reads its commands from the rest of stdin.
_BOOTSTRAP = """\
import os, sys, tempfile
path = os.path.join(os.path.realpath(tempfile.mkdtemp(prefix="opledger-")), "worker.pyz")
left = int(sys.argv[1])
with open(path, "wb") as file:
    while left:
        left -= file.write(os.read(0, left) or sys.exit(1))
os.execv(sys.executable, [sys.executable, path])
"""
# It is sent as one line, because the login shell may be tcsh, which allows no line break inside quotes.
BOOTSTRAP = f"exec(bytes.fromhex('{_BOOTSTRAP.encode().hex()}'))"


@cache
def bundle(plugins: tuple[str, ...] = ()) -> bytes:
    """The archive, with the plugins that are files or folders. One named as a module must be installed on the hosts."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("__main__.py", _MAIN)
        for package in ("opledger", "opledger/collectors"):
            archive.writestr(f"{package}/__init__.py", "")
        for package in _PACKAGES:
            root = Path(import_module(f"opledger.{package}").__path__[0])
            _add_package(archive, root, f"opledger/{package.replace('.', '/')}")
        for plugin, name in zip(plugins, bundled_names(plugins), strict=True):
            kernel_types, module = list(load_plugin(plugin)), _add_plugin(archive, plugin, name)
            archive.writestr(f"{name}/__init__.py", _PLUGIN.format(module=module, kernel_types=kernel_types))
    return buffer.getvalue()


def _add_plugin(archive: zipfile.ZipFile, plugin: str, name: str) -> str:
    """Adds the plugin's files and returns the module to import. Files keep their names, because errors show them."""
    path = Path(plugin)
    if path.name == "__init__.py":
        _add_package(archive, path.parent, path.parent.name)
        return path.parent.name
    if not plugin.endswith(".py"):
        return plugin
    stem = path.stem.replace(".", "_")
    archive.writestr(f"{name}/{stem}.py", path.read_bytes())
    return f"{name}.{stem}"


def _add_package(archive: zipfile.ZipFile, root: Path, folder: str) -> None:
    sources = sorted(path.relative_to(root) for path in root.rglob("*.py") if path.is_file())
    # Without an entry of its own, a folder that has no __init__.py cannot be imported from an archive.
    for parent in sorted({source.parent for source in sources} - {Path()}):
        archive.writestr(f"{folder}/{parent}/", "")
    for source in sources:
        archive.writestr(f"{folder}/{source}", (root / source).read_bytes())


def bundled_names(plugins: Sequence[str]) -> list[str]:
    """The module under which the worker finds each plugin."""
    return [f"opledger_plugin_{index}" for index in range(len(plugins))]
