"""Two machines on this one. Use as `with two_machines() as machines`; it skips if it may not."""

import contextlib
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


@dataclass
class Machines:
    """Two network namespaces, joined by one link that has the same name at both ends."""

    names: list[str]
    interface: str = "link0"

    def prefixes(self, *machines):
        """For `launch.Workers`: puts each rank on the machine with that number."""
        return [[IP, "netns", "exec", self.names[machine]] for machine in machines]

    def cut(self):
        """Packets vanish, and neither end is told."""
        ip("-n", self.names[1], "link", "set", self.interface, "down")


def count_shared_memories(_rank=None):
    """Those that this process has mapped: its own, and those of the peers on its machine."""
    return len(set(re.findall(r"memfd:headrace-\w+", Path("/proc/self/maps").read_text())))


def ip(*words):
    subprocess.run([IP, *words], check=True, capture_output=True, text=True)


@contextlib.contextmanager
def two_machines():
    if IP is None:
        pytest.skip("network namespaces need the ip command")
    made = Machines([])
    try:
        try:
            _build(made)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces are not permitted: {error.stderr.strip()}")
        yield made
    finally:
        for name in made.names:
            ip("netns", "delete", name)


def _build(made):
    for number in range(2):
        name = f"headrace-{os.getpid()}-{number}"
        ip("netns", "add", name)
        made.names.append(name)
    link, (first, second) = made.interface, made.names
    ip("-n", first, "link", "add", link, "type", "veth", "peer", "name", link, "netns", second)
    for number, name in enumerate(made.names):
        ip("-n", name, "address", "add", f"10.0.0.{number + 1}/24", "dev", link)
        for interface in (link, "lo"):
            ip("-n", name, "link", "set", interface, "up")
    ip("netns", "exec", first, "true")
