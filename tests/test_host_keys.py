"""Which host keys perseusrun takes on trust, with today's ssh and with stand-ins for old ones."""

import shutil
import sys

import pytest

from support import launchers, ssh
from support.processes import Processes

# By version of OpenSSH: the arguments that it refuses, and its words for that.
REFUSALS = {
    "new": ("never", ""),
    "7.4": ("*accept-new*", 'command-line line 0: unsupported option "accept-new".'),
    "6.6": ("*accept-new*|-G", "unknown option -- G"),
}


class Client:
    """The real ssh with files of its own, less what an old one lacks."""

    def __init__(self, cluster, folder, version, *config):
        self._cluster, self._folder = cluster, folder
        self.known = folder / "known hosts"
        names = [f"Host {host.name}\nHostName {host.address}" for host in cluster.hosts]
        lines = [f'UserKnownHostsFile "{self.known}"', "HashKnownHosts yes", *config, *names]
        (folder / "config").write_text("\n".join(lines))
        pattern, words = REFUSALS[version]
        (folder / "ssh").write_text(
            "#!/bin/sh\nfor word; do\n"
            f"case $word in {pattern}) echo '{words}' >&2; exit 255;; esac\n"
            f'done; exec {shutil.which("ssh")} -F {folder}/config "$@"\n'
        )
        (folder / "ssh").chmod(0o755)

    def know(self, index, key):
        self.known.write_text(
            f"[{self._cluster.hosts[index].address}]:{ssh.PORT} {key.read_text()}"
        )

    def run(self, controller, hosts):
        if controller == "--mpi":
            launchers.require_mpirun()
        flags = [controller, "-p", ssh.PORT, "-i", self._cluster.key, "-np", 2, "-H", hosts]
        command = [sys.executable, "-m", "perseus.launch", *flags, "echo", "ran"]
        path = f"{self._folder}:{self._cluster.variables()['PATH']}"
        return Processes([self._cluster.hosts[0].command(*command)], PATH=path).finish(60)


def assert_refused(job):
    assert any(job.codes) and ":ran" not in job.output, job.output
    assert "verification failed" in job.output, job.output


@pytest.mark.parametrize("controller", ["--gloo", "--mpi"])
@pytest.mark.parametrize("version", ["new", "7.4"])
def test_a_new_key_is_accepted_and_a_changed_one_refused(cluster, tmp_path, version, controller):
    client = Client(cluster, tmp_path, version)
    for _ in range(2):
        assert client.run(controller, "beta,gamma").succeed().count(":ran") == 2
        assert len(client.known.read_text().splitlines()) == 2
    client.know(2, cluster.key.with_name(f"{cluster.key.name}.pub"))
    assert_refused(client.run(controller, "beta,gamma"))


@pytest.mark.parametrize("controller", ["--gloo", "--mpi"])
def test_the_users_choice_for_one_host_holds(cluster, tmp_path, controller):
    client = Client(cluster, tmp_path, "7.4", "Host gamma", "StrictHostKeyChecking yes")
    assert_refused(client.run(controller, "beta,gamma"))


def test_an_ssh_that_cannot_show_its_configuration_takes_known_hosts_only(cluster, tmp_path):
    client = Client(cluster, tmp_path, "6.6")
    assert_refused(client.run("--gloo", "beta:2"))
    client.know(1, cluster.folder / "host.pub")
    client.run("--gloo", "beta:2").succeed()
