"""Compiles cpp/gpu/kernels.cu to the PTX that ships. Run it through scripts/ptx."""

from __future__ import annotations

import argparse
import ctypes
import subprocess
import sys
from pathlib import Path

CPP = Path(__file__).parents[1] / "cpp"
PTX = CPP / "gpu/kernels.ptx"

# NVRTC 11.8 writes PTX 7.8, which every driver from 520 on can load. Without contraction the
# kernels round as the host's do.
OPTIONS = ["--gpu-architecture=compute_60", "--std=c++17", "--fmad=false", "--device-int128"]
ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"]


def compile_kernels(nvidia: Path) -> bytes:
    ctypes.CDLL(str(nvidia / "cuda_nvrtc/lib/libnvrtc-builtins.so.11.8"))
    nvrtc = ctypes.CDLL(str(nvidia / "cuda_nvrtc/lib/libnvrtc.so.11.2"))
    program = ctypes.c_void_p()
    source = (CPP / "gpu/kernels.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    options = [each.encode() for each in [*OPTIONS, f"--include-path={CPP}"]]
    failed = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*options)
    )
    log = fetch("ProgramLog").decode()
    if failed or log:
        sys.exit(log or f"NVRTC failed with code {failed}")
    return fetch("PTX")


def assemble(nvidia: Path, architecture: str) -> None:
    command = [str(nvidia / "cu13/bin/ptxas"), f"--gpu-name={architecture}", "--warning-as-error"]
    subprocess.run([*command, "--output-file=/dev/null", str(PTX)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nvidia", type=Path, help="the folder of NVIDIA's packages")
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    arguments = parser.parse_args()
    ptx = compile_kernels(arguments.nvidia)
    if b".local" in ptx:
        sys.exit("a kernel keeps values in local memory, which is slow: unroll its loops")
    if not arguments.check:
        PTX.write_bytes(ptx)
    elif ptx != PTX.read_bytes():
        sys.exit(f"{PTX.name} is not what its sources compile to: run scripts/ptx")
    for architecture in ARCHITECTURES:
        assemble(arguments.nvidia, architecture)


if __name__ == "__main__":
    main()
