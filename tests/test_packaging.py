"""Installs as users do: away from the checkout, with build isolation, and so with no torch."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.digits import assert_trained_for
from support.processes import ROOT, Processes

pytestmark = pytest.mark.packaging

BUILD_SECONDS = 500


def run(*command, **options):
    return Processes([command], **options).succeed(BUILD_SECONDS)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("this is no git checkout")
    copy = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, copy / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message", "copy"]):
        run("git", *arguments, cwd=copy)
    return copy


def install_and_train(source, directory):
    target = directory / "installed"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, source)
    shutil.copytree(target / "perseus/examples", directory, dirs_exist_ok=True)
    assert (directory / "pytorch_ddp_benchmark.py").exists()
    options = {"cwd": directory, "PYTHONPATH": str(target), "PYTHON": sys.executable}
    core = run(sys.executable, "-c", "from perseus import _core; print(_core.__file__)", **options)
    assert core.startswith(str(target))
    alias = run(target / "bin/perseus", "alias", "path", **options).strip()
    assert alias.startswith(str(target))
    assert Path(alias, "horovod/common/__init__.py").exists()
    run(target / "bin/perseusrun", "-np", "2", "./train.sh", "--epochs", "2", **options)
    assert_trained_for(2, directory / "checkpoint.pt")
    return core.strip()


def test_a_wheel_built_from_the_sdist(repository, tmp_path):
    # The installed core is the optimised one. Here that would take minutes, and show nothing.
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0 -g0\n')
    compiler.chmod(0o755)
    quickly = {"CC": str(compiler), "CXX": str(compiler)}
    run(sys.executable, "-m", "build", "--outdir", tmp_path, repository, **quickly)
    (wheel,) = tmp_path.glob("*.whl")
    files = zipfile.ZipFile(wheel).namelist()
    assert "perseus/py.typed" in files
    assert "perseus/report/style.css" in files
    assert not [name for name in files if name.startswith("horovod")]
    assert [name.split(".")[0] for name in files if ".so" in name] == ["perseus/_core"]
    libraries = run("ldd", install_and_train(wheel, tmp_path))
    names = [line.split()[0] for line in libraries.splitlines()]
    assert not [
        name for name in names if name.startswith(("libtorch", "libmpi", "libcu", "libnccl"))
    ]


@pytest.mark.slow
def test_a_git_url(repository, tmp_path):
    install_and_train(f"git+{repository.as_uri()}", tmp_path)
