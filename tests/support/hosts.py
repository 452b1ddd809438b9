"""Hosts on this machine: each has its own network namespace, host name, cache and private disk, and no way out."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.jobs import wait_until

START = Path(__file__).parents[2] / "cluster/start"
HEAD = "10.77.0.1"


def available():
    return os.geteuid() == 0 and shutil.which("ip") and not subprocess.run(["unshare", "-nmu", "true"]).returncode


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True)


class Hosts:
    """Host 0 is the head. Only it sees what is in `private`; the others have an empty disk there."""

    def __init__(self, folder, count):
        self.folder, self.private, self.nodes = folder, folder / "private", {}
        self.private.mkdir()
        self.also_hidden = []  # from the hosts that start from now on
        self.names = [f"distinfer-{os.getpid()}-{number}" for number in range(count)]
        self.token, self.ray_folder = secrets.token_hex(32), tempfile.mkdtemp(prefix="ray")
        for name in self.names:
            ip("netns", "add", name)
            ip("-n", name, "link", "set", "lo", "up")
        ip("-n", self.names[0], "link", "add", "wire", "type", "bridge")
        for number, name in enumerate(self.names):
            if number:
                ip(
                    "-n",
                    name,
                    "link",
                    "add",
                    "wire",
                    "type",
                    "veth",
                    "peer",
                    "name",
                    f"to{number}",
                    "netns",
                    self.names[0],
                )
                ip("-n", self.names[0], "link", "set", f"to{number}", "master", "wire", "up")
            ip("-n", name, "address", "add", f"10.77.0.{number + 1}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")

    def popen(self, number, *command, **options):
        hidden = [self.private, *self.also_hidden] if number else []
        hide = "".join(f"mount -t tmpfs private {folder} && " for folder in hidden)
        shell = ["unshare", "--mount", "--uts", "sh", "-c", f'hostname host{number} && {hide}exec "$@"', "sh"]
        own = {"DISTINFER_CACHE": str(self.cache(number)), "RAY_AUTH_TOKEN": self.token, "PYTHON": sys.executable}
        path = {"PATH": os.defpath + ":/usr/sbin:/sbin"}
        line = ["ip", "netns", "exec", self.names[number], *shell, *map(str, command)]
        return subprocess.Popen(line, env={**os.environ, **own, **path}, text=True, cwd="/", **options)

    def cache(self, number):
        return self.folder / f"cache{number}"

    def start(self, *numbers):
        """One after the other, since they share the folder in which Ray numbers its sockets."""
        for number in numbers:
            role = ["worker", f"{HEAD}:6379"] if number else ["head", f"--temp-dir={self.ray_folder}"]
            options = [
                f"--node-ip-address=10.77.0.{number + 1}",
                "--num-cpus=1",
                "--num-gpus=0",
                "--object-store-memory=100000000",
            ]
            with open(self.folder / f"log{number}", "w") as log:
                self.nodes[number] = self.popen(number, START, *role, *options, "--block", stdout=log, stderr=log)
            log = self.folder / f"log{number}"
            wait_until(lambda: "Ray runtime started" in log.read_text() or self.nodes[number].poll() is not None)  # noqa: B023
            assert self.nodes[number].poll() is None, log.read_text()

    def kill(self, number):
        """As a power cut would: every process in its namespace, all of which this class has started."""
        found = subprocess.run(["ip", "netns", "pids", self.names[number]], capture_output=True, text=True, check=True)
        for process in found.stdout.split():
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(int(process)).kill()
        if number in self.nodes:
            self.nodes.pop(number).wait()

    def link(self, number, state):
        ip("-n", self.names[0], "link", "set", f"to{number}", state)

    def close(self):
        for number, name in enumerate(self.names):
            self.kill(number)
            ip("netns", "delete", name)
        shutil.rmtree(self.ray_folder, ignore_errors=True)
