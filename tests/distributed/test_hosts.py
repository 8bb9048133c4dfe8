"""A killed rank ends the job, which then resumes: on one host, and on two that speak TCP."""

import json
import os
import shutil
import subprocess
import time
from contextlib import ExitStack

import pytest

import burnish as bn
from distributed import scenarios
from distributed.launch import MPIRUN, TIMEOUT, left, mpirun, program, run, succeeded

pytestmark = pytest.mark.slow

# A range that is kept for tests, on a link that leads nowhere else.
ADDRESSES = "192.0.2.1", "192.0.2.2"
IP = shutil.which("ip", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]))

# It stands in for ssh, and is called with options, a host and a command.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
exec {ip} netns exec "{prefix}$host" sh -c "$*"
"""


def ip(*arguments):
    done = subprocess.run([IP, *arguments], capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise OSError(done.stderr.strip())
    return done.stdout


class Hosts:
    """Two network namespaces, which a pair of virtual cards joins."""

    def __init__(self, folder, stack):
        prefix = f"burnish-{os.getpid()}-"
        self._names = first, second = [prefix + address for address in ADDRESSES]
        for name in self._names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", first, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", second)
        for name, address in zip(self._names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", name, "link", "set", link, "up")
        # The kernel may take a second to mark a card as running, and until then MPI ignores it.
        deadline = time.monotonic() + TIMEOUT
        while any(self._card(name)["operstate"] != "UP" for name in self._names):
            assert time.monotonic() < deadline, "the virtual cards did not come up"
            time.sleep(0.05)
        self._shell = folder / "remote-shell"
        self._shell.write_text(REMOTE_SHELL.format(ip=IP, prefix=prefix))
        self._shell.chmod(0o755)

    def mpirun(self, ranks, command):
        launcher = ["-launcher", "ssh", "-launcher-exec", self._shell, "-iface", "eth0"]
        hosts = ["-hosts", ",".join(ADDRESSES), "-n", ranks]
        inside = [IP, "netns", "exec", self._names[0]]
        # The hosts share a kernel, so MPI's network layer might still find a way through memory.
        tcp = {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"}
        return run([*inside, MPIRUN, *launcher, *hosts, *command], **tcp)

    def bytes_sent(self):
        return self._card(self._names[1])["stats64"]["tx"]["bytes"]

    def _card(self, name):
        return json.loads(ip("-n", name, "-json", "-stats", "link", "show", "eth0"))[0]


@pytest.fixture
def hosts(tmp_path):
    with ExitStack() as stack:
        try:
            if IP is None:
                raise OSError("iproute2 is not installed")
            made = Hosts(tmp_path, stack)
        except OSError as error:
            if os.environ.get("BURNISH_TEST_NAMESPACES"):
                raise
            pytest.skip(f"cannot make network namespaces, which needs Linux and root: {error}")
        yield made


def killed_and_resumed(start, folder):
    killed = start(2, program("killable", folder, 10))
    assert killed.returncode and "was not killed" not in killed.stdout, killed.stdout
    assert (folder / "checkpoint.safetensors").exists(), killed.stdout
    assert bn.load(folder / "checkpoint.safetensors")["step"] == 9, killed.stdout
    succeeded(start(2, program("killable", folder)))
    first, second = results = left(folder, 2)
    assert first["resumed"] == first["unbroken"] == second["resumed"]
    scenarios.assert_follows_one_process(results, [scenarios.shuffled_with_metrics])
    return results


def test_on_one_host(tmp_path):
    assert [each["local_rank"] for each in killed_and_resumed(mpirun, tmp_path)] == [0, 1]


def test_on_two_hosts(hosts, tmp_path):
    assert [each["local_rank"] for each in killed_and_resumed(hosts.mpirun, tmp_path)] == [0, 0]
    # The program ends by adding up this many bytes.
    assert hosts.bytes_sent() > 3 * 300_000 * 4


def test_four_ranks_on_two_hosts_follow_one_process(hosts, tmp_path):
    succeeded(hosts.mpirun(4, program("training", tmp_path)))
    scenarios.assert_follows_one_process(left(tmp_path, 4))
