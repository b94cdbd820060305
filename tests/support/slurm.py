"""A real Slurm, whose nodes are the first two hosts of a Network. .ci/run unpacks it."""

import os
import shlex
import tempfile
from pathlib import Path

import pytest

from support.hosts import MPI_OVER_TCP
from support.processes import ROOT, Processes, wait_until

_USR = ROOT / ".envs/slurm/usr"


class Slurm:
    def __init__(self, network):
        self.hosts = network.hosts[:2]
        self._runs = []

    def __enter__(self):
        if not _USR.exists():
            pytest.skip("Debian's packages of Slurm have not been fetched")
        self._directory = tempfile.TemporaryDirectory()
        self.folder = Path(self._directory.name)
        [self._plugins] = _USR.glob("lib/*/slurm-wlm")
        self._write_files()
        daemons = [self._on(self.hosts[0], _USR / "sbin/slurmctld-wlm", "-Dc")]
        daemons += [
            self._on(host, _USR / "sbin/slurmd-wlm", "-Dc", "-d", self.folder / "slurmstepd")
            for host in self.hosts
        ]
        self._daemons = Processes(daemons, self.folder, **self._variables())
        is_up = wait_until(lambda: self.run("sinfo -ho %T").finish().output == "idle\n", 30)
        if not is_up:
            self.__exit__()
            pytest.fail(self._daemons.output)
        return self

    def __exit__(self, *_):
        for step in self._runs:  # which ends its tasks too
            step.stop()
        self._daemons.stop()
        self._directory.cleanup()

    def _write_files(self):
        folder, names = self.folder, ",".join(host.name for host in self.hosts)
        options = {
            "ClusterName": "test",
            "SlurmctldHost": self.hosts[0].name,
            "SlurmUser": "root",
            "AuthType": "auth/none",  # nothing outside the namespaces can reach it
            "CredType": "cred/none",
            "PluginDir": self._plugins,
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "bf_interval=1,sched_interval=1,batch_sched_delay=0",
            "SlurmdParameters": "config_overrides",
            "MailProg": "/bin/true",
            "StateSaveLocation": folder,
            "SlurmctldPidFile": folder / "controller.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "SlurmdSpoolDir": folder / "%n",
            "TmpFS": folder / "%n",
            "NodeName": f"{names} CPUs=8",
            "PartitionName": f"all Nodes={names} Default=YES",
        }
        libraries = shlex.quote(self._variables()["LD_LIBRARY_PATH"])
        files = {
            "slurm.conf": map("{0[0]}={0[1]}".format, options.items()),
            "cgroup.conf": ["CgroupPlugin=cgroup/v1"],  # unused, but detecting it would fail
            "hosts": ["127.0.0.1 localhost", *(f"{x.address} {x.name}" for x in self.hosts)],
            "slurmstepd": [
                "#!/bin/sh",
                f'LD_LIBRARY_PATH={libraries} exec {_USR}/sbin/slurmstepd-wlm "$@"',
            ],
        }
        for name, lines in files.items():
            (folder / name).write_text("\n".join([*lines, ""]))
        (folder / "slurmstepd").chmod(0o755)

    def _variables(self):
        return {
            "SLURM_CONF": str(self.folder / "slurm.conf"),
            "LD_LIBRARY_PATH": str(self._plugins),
            "PATH": f"{_USR}/bin{os.pathsep}{os.environ['PATH']}",
        }

    def _on(self, host, *command):
        bind = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"']
        return host.command(*bind, self.folder / "hosts", *command)

    def run(self, line, **variables):
        """A line of shell, on the first node."""
        command = self._on(self.hosts[0], "sh", "-c", line)
        variables = {**self._variables(), **MPI_OVER_TCP, **variables}
        self._runs.append(Processes([command], self.folder, **variables))
        return self._runs[-1]
