"""Builds the core in place, and the benchmark of the kernels from the core's objects."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from gpu_check import ROOT

_FOLDER = ROOT / "build/gpu-check" / sys.implementation.cache_tag
_CORE = ROOT / f"perseus/_core{sysconfig.get_config_var('EXT_SUFFIX')}"
_BENCHMARK = ROOT / "benchmarks/gpu_packing.cpp"

PACKING = _FOLDER / "packing"
COMPILER = shlex.split(os.environ.get("CXX") or "c++")


def missing_tools() -> list[str]:
    tools = {
        f"a C++ compiler ({COMPILER[0]})": shutil.which(COMPILER[0]),
        "Python's headers (python3-dev)": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    return [name for name, is_found in tools.items() if not is_found]


def _state() -> str:
    """Goes by contents, since copying a checkout to the GPU's machine may change the dates."""
    files = [ROOT / "setup.py", *sorted(ROOT.glob("cpp/*/*.*")), _BENCHMARK, _CORE, PACKING]
    return hashlib.sha256(b"".join(x.read_bytes() for x in files if x.is_file())).hexdigest()


def main() -> int:
    """A benchmark that does not build fails only its own part."""
    stamp, benchmark = _FOLDER / "stamp", _FOLDER / "packing.o"
    if stamp.exists() and stamp.read_text() == _state():
        print("nothing has changed since the last build")
        return 0
    shutil.rmtree(_FOLDER, ignore_errors=True)
    _FOLDER.mkdir(parents=True)
    setup = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", "--force"]
    flags = {name: f"{os.environ.get(name, '')} -g0" for name in ("CFLAGS", "CXXFLAGS")}
    compile_it = [*COMPILER, "-std=c++17", "-O2", "-Icpp", "-c", str(_BENCHMARK), f"-o{benchmark}"]
    with subprocess.Popen(compile_it):
        status = subprocess.call([*setup, f"--build-temp={_FOLDER}"], env={**os.environ, **flags})
    if status == 0 and benchmark.exists():
        objects = [str(each) for each in _FOLDER.rglob("*.o") if each.stem != "bindings"]
        if subprocess.call([*COMPILER, *objects, f"-o{PACKING}", "-pthread", "-ldl"]) == 0:
            stamp.write_text(_state())
    return status


if __name__ == "__main__":
    sys.exit(main())
