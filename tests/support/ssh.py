"""A real sshd on each host of a Network, with keys and a client configuration of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.hosts import MPI_OVER_TCP
from support.processes import Processes, wait_until

PORT = 2222
SSHD = "/usr/sbin/sshd"


class Cluster:
    def __init__(self, network):
        self.hosts = network.hosts

    def __enter__(self):
        if not (os.path.exists(SSHD) and shutil.which("ssh")):
            pytest.skip("there is no sshd; it is in Debian's openssh-server")
        self._directory = tempfile.TemporaryDirectory()
        folder = self.folder = Path(self._directory.name)
        self.key = folder / "a key's file"
        for key in (self.key, folder / "host"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        shutil.copy(f"{self.key}.pub", folder / "authorized")
        self._write_files()
        os.makedirs("/run/sshd", exist_ok=True)  # where it confines its children
        self._servers = Processes(
            [host.command(SSHD, "-De", "-f", folder / "sshd") for host in self.hosts]
        )
        is_up = wait_until(lambda: self._servers.output.count("listening") == len(self.hosts), 30)
        assert is_up, self._servers.output
        return self

    def __exit__(self, *_):
        self._servers.stop()
        self._directory.cleanup()

    def _write_files(self):
        folder = self.folder
        files = {
            "sshd": [
                f"ListenAddress 0.0.0.0:{PORT}",
                f"HostKey {folder}/host",
                f"AuthorizedKeysFile {folder}/authorized",
                "StrictModes no",
                "PidFile none",
                "KexAlgorithms curve25519-sha256",
                f"SetEnv HOME={folder}",
            ],
            "client": [
                f"UserKnownHostsFile {folder}/known",
                *(f"Host {host.name}\nHostName {host.address}" for host in self.hosts),
            ],
            ".bashrc": ["echo Welcome to the cluster"],
            # The real ssh, kept away from the files of whoever runs the tests.
            "ssh": ["#!/bin/sh", f'exec {shutil.which("ssh")} -F {folder}/client "$@"'],
        }
        for name, lines in files.items():
            (folder / name).write_text("\n".join([*lines, ""]))
        (folder / "ssh").chmod(0o755)

    def variables(self, **others):
        path = others.pop("PATH", os.environ["PATH"])
        return {"PATH": f"{self.folder}{os.pathsep}{path}", **MPI_OVER_TCP, **others}

    def perseusrun(self, *arguments, **options):
        """On the first host."""
        command = [sys.executable, "-m", "perseus.launch", "-p", PORT, "-i", self.key, *arguments]
        return Processes([self.hosts[0].command(*command)], **self.variables(**options))
