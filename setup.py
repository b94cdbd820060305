"""Builds the C++ core. Everything else about the package is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile("MAX_JOBS").install()

SOURCES = sorted(set(glob("cpp/*/*.cpp")) - set(glob("cpp/tests/*")))

# Without contraction, every processor rounds alike and all ranks get the same bits.
FLAGS = ["-O3", "-ffp-contract=off", "-pthread"]

setup(
    ext_modules=[
        Pybind11Extension(
            "perseus._core",
            SOURCES,
            depends=glob("cpp/*/*.h") + glob("cpp/*/*.ptx"),
            include_dirs=["cpp"],
            cxx_std=17,
            extra_compile_args=FLAGS,
            libraries=["dl"],
            extra_link_args=["-pthread"],
        )
    ]
)
