"""Several hosts on one machine, each a network namespace with one link to a bridge.

The bridge has a namespace of its own, so the hosts can reach nothing but each other.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from typing import Any

import pytest
from ranks import start

INTERFACE = "eth0"

IP = shutil.which("ip", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))


def ip(words: str) -> str:
    return subprocess.check_output([IP, *words.split()], text=True, stderr=subprocess.STDOUT)


class Hosts:
    """The hosts of one test, which are numbered from 0."""

    def __init__(self, count: int) -> None:
        prefix = f"allcomm-{secrets.token_hex(4)}"
        self.switch = f"{prefix}-switch"
        self.names = [f"{prefix}-host{host}" for host in range(count)]

    def address(self, host: int) -> str:
        return f"10.77.0.{host + 1}"

    def start(self, host: int, command: list[Any], **variables: str) -> subprocess.Popen[str]:
        return start([IP, "netns", "exec", self.names[host], *command], **variables)

    def kill(self, host: int) -> None:
        """Kills all of a host's processes."""
        for pid in ip(f"netns pids {self.names[host]}").split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    def cut(self, host: int) -> None:
        """Drops all of a host's packets from now on, with no sign of that on any host."""
        ip(f"-n {self.switch} link set port{host} nomaster")

    def connect(self, host: int) -> None:
        """Links a host to the bridge. Its first interface leads nowhere, as Docker's often does."""
        name = self.names[host]
        ip(f"-n {name} link set lo up")
        ip(f"-n {name} link add name docker0 up type veth peer name container")
        ip(f"-n {name} link set container up")
        ip(f"-n {name} address add 172.17.0.1/16 dev docker0")
        link = f"type veth peer name {INTERFACE} netns {name}"
        ip(f"-n {self.switch} link add name port{host} up master bridge0 {link}")
        ip(f"-n {name} address add {self.address(host)}/24 dev {INTERFACE}")
        ip(f"-n {name} link set {INTERFACE} up")
        # The kernel may take a second to mark the link as running, and UCX uses no other.
        deadline = time.monotonic() + 10
        while "state UP" not in ip(f"-n {name} link show {INTERFACE}"):
            assert time.monotonic() < deadline, f"the link of {name} has not come up"
            time.sleep(0.02)


@contextlib.contextmanager
def make_hosts(count: int) -> Iterator[Hosts]:
    """Makes the hosts, or skips the test. At the end they go, with all that still runs on them."""
    if not IP:
        pytest.skip("the `ip` program (iproute2) is missing")
    hosts = Hosts(count)
    try:
        ip(f"netns add {hosts.switch}")
    except subprocess.CalledProcessError as error:
        pytest.skip(f"network namespaces can't be made: {error.output.strip()}")
    with contextlib.ExitStack() as at_end:
        at_end.callback(ip, f"netns delete {hosts.switch}")
        ip(f"-n {hosts.switch} link add name bridge0 up type bridge")
        for host, name in enumerate(hosts.names):
            ip(f"netns add {name}")
            at_end.callback(ip, f"netns delete {name}")
            at_end.callback(hosts.kill, host)
            hosts.connect(host)
        yield hosts
