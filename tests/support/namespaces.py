"""Hosts in network namespaces, joined by a bridge that reaches nothing else.

Each has its own name, and an /etc/hosts that maps that name to 127.0.1.1, as Debian's installer does. The namespaces
belong to idle processes, so nothing is left once those end.
"""

import os
import shutil
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

NAMES = [f"n{index}" for index in range(4)]


class Network(ExitStack):
    def __init__(self, directory):
        super().__init__()
        if os.geteuid() or not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
            pytest.skip("network namespaces need root, and iproute2")
        self._holders = {name: self._hold() for name in ("switch", *NAMES)}
        self._run("switch", "ip link add bridge0 type bridge && ip link set bridge0 up")
        for name in NAMES:
            lines = (f"{'127.0.1.1' if each == name else self.address(each)} {each} {each}.job" for each in NAMES)
            (hosts := directory / f"{name}.hosts").write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
            cable = f"ip link add {name} type veth peer name eth7 netns {self._holders[name]}"
            self._run("switch", f"{cable} && ip link set {name} master bridge0 up")
            self._run(name, f"ip address add {self.address(name)}/24 dev eth7 && ip link set eth7 up")
            self._run(name, f"ip link set lo up && hostname {name} && mount --bind {hosts} /etc/hosts")

    def _hold(self):
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
        holder = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        holder.stdout.readline()
        return holder.pid

    def _run(self, name, script):
        subprocess.run([*self.entering(name), "sh", "-c", script], check=True)

    def address(self, name):
        return f"192.0.2.{NAMES.index(name) + 1}"

    def entering(self, name):
        """The words that run a command on that host."""
        return ["nsenter", f"--target={self._holders[name]}", "--net", "--uts", "--mount"]

    def processes(self):
        """The ids of all processes on the hosts, apart from the idle ones."""
        spaces = {Path(f"/proc/{pid}/ns/net").readlink() for pid in self._holders.values()}
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                found += [int(process.name)] * ((process / "ns/net").readlink() in spaces)
        return sorted(set(found) - set(self._holders.values()))
