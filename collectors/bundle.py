"""The worker as one zip archive, which runs in any interpreter that has torch."""

import io
import zipfile
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path

_PACKAGES = ("core", "collectors.devices", "collectors.operators", "collectors.worker")

_MAIN = """\
import sys
from pathlib import Path

if len(sys.argv) > 1:
    from opledger.collectors.worker.main import work
    work(Path(sys.argv[1]))
else:
    from opledger.collectors.worker.keeper import Keeper
    Keeper(Path(__file__).parent).serve()
"""

# The whole command line for a host. It reads the archive from stdin and nothing beyond it, then runs it as the keeper.
BOOTSTRAP = """\
import os, sys, tempfile
path = os.path.join(os.path.realpath(tempfile.mkdtemp(prefix="opledger-")), "worker.pyz")
left = int(sys.argv[1])
with open(path, "wb") as file:
    while left:
        left -= file.write(os.read(0, left) or sys.exit(1))
os.execv(sys.executable, [sys.executable, path])
"""


@cache
def bundle(plugins: tuple[str, ...] = ()) -> bytes:
    """Plugins that are files travel in it. Those that are module names must be installed on the hosts."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("__main__.py", _MAIN)
        for package in ("opledger", "opledger/collectors"):
            archive.writestr(f"{package}/__init__.py", "")
        for package in _PACKAGES:
            root = Path(import_module(f"opledger.{package}").__path__[0])
            for path in sorted(root.rglob("*.py")):
                archive.writestr(f"opledger/{package.replace('.', '/')}/{path.relative_to(root)}", path.read_bytes())
        for plugin, module in zip(plugins, bundled_names(plugins), strict=True):
            if plugin != module:
                archive.writestr(f"{module}.py", Path(plugin).read_bytes())
    return buffer.getvalue()


def bundled_names(plugins: Sequence[str]) -> list[str]:
    """The module under which the worker finds each plugin."""
    return [f"opledger_plugin_{index}" if plugin.endswith(".py") else plugin for index, plugin in enumerate(plugins)]
