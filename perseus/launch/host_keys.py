"""Nobody can answer ssh's prompt, so a new host's key is taken on trust. A changed one is not."""

from __future__ import annotations

import itertools
import os
import pwd
import subprocess
from collections.abc import Mapping, Sequence

_ACCEPT_NEW = ["-o", "StrictHostKeyChecking=accept-new"]  # since OpenSSH 7.6
_ACCEPT_ANY = ["-o", "StrictHostKeyChecking=no"]


def _ask(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="surrogateescape",
            timeout=5,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 255, "", str(error))


def _files(listed: str) -> list[str]:
    """ssh puts spaces between the paths, and leaves those inside them as they are."""
    words = listed.split(" ")
    paths = (" ".join(words[a:b]) for a, b in itertools.combinations(range(len(words) + 1), 2))
    home = pwd.getpwuid(os.getuid()).pw_dir  # ssh does not go by HOME
    expanded = (home + each[1:] if each[:2] == "~/" else os.path.expanduser(each) for each in paths)
    return list(filter(os.path.isfile, expanded))


def _is_surely_new(config: Mapping[str, str]) -> bool:
    name, port = config["hostname"], config.get("port", "22")
    entry = config.get("hostkeyalias") or (name if port == "22" else f"[{name}]:{port}")
    lists = (config.get(f"{whose}knownhostsfile", "") for whose in ("user", "global"))
    files = itertools.chain.from_iterable(map(_files, lists))
    searches = (_ask("ssh-keygen", "-F", entry, "-f", file) for file in files)
    return not any(each.stdout or each.returncode not in (0, 1) for each in searches)


def options(ssh: str, arguments: Sequence[str]) -> list[str]:
    """To go before these arguments, which end with the host.

    None if the user has made a choice, or if ssh is too old to tell (before OpenSSH 6.8).
    """
    lines = _ask(ssh, "-G", *arguments).stdout.splitlines()
    config = dict(line.partition(" ")[::2] for line in lines)
    if config.get("stricthostkeychecking") != "ask":
        return []
    if _ask(ssh, "-G", *_ACCEPT_NEW, *arguments).returncode == 0:
        return _ACCEPT_NEW
    return _ACCEPT_ANY if _is_surely_new(config) else []
