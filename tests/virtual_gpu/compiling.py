"""Compiles the two libraries, once for each state of their sources."""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import shutil
import subprocess
import sys
from functools import cache
from itertools import product
from pathlib import Path
from unittest import SkipTest

CUDA_LIBRARY = "libcuda.so.1"
NVML_LIBRARY = "libnvidia-ml.so.1"

PACKAGE = Path(__file__).resolve().parent
_SOURCES = PACKAGE / "src"
_BUILT = PACKAGE.parent.parent / "build" / "virtual-gpu"
_FLAGS = ("-shared", "-fPIC", "-O1", "-g", "-pthread", "-D_GNU_SOURCE")
_WARNINGS = ("-Wall", "-Wextra", "-Wno-unused-parameter")

#: A header from each folder that is needed, by the package that torch installs it with. CUDA 13
#: and CUDA 12 have the runtime's in different folders.
_HEADERS = (
    ("nvidia", ("cu13/include", "cuda_runtime/include"), "cuda_runtime_api.h"),
    ("nvidia", ("cudnn/include",), "cudnn_graph.h"),
    ("nvidia", ("nccl/include",), "nccl.h"),
    ("triton", ("backends/nvidia/include",), "crt/host_defines.h"),
)


class Unavailable(SkipTest):
    """The library cannot be built here. In a test, this is a skip."""


@cache
def nvml_library(driver: int) -> Path:
    sources = [_SOURCES / "machine.c", _SOURCES / "nvml.c"]
    return _compile(NVML_LIBRARY, sources, [f"-DDRIVER={driver}"])


@cache
def cuda_library() -> Path:
    """The driver, the runtime, cuBLAS, cuDNN and NCCL in one."""
    sources = sorted(set(_SOURCES.glob("*.c")) - {_SOURCES / "nvml.c"})
    includes = [f"-isystem{_include_folder(*header)}" for header in _HEADERS]
    return _compile(CUDA_LIBRARY, sources, [*includes, "-ldl"])


def _include_folder(package: str, folders: tuple[str, ...], header: str) -> Path:
    spec = importlib.util.find_spec(package)
    for root, folder in product((spec and spec.submodule_search_locations) or (), folders):
        if Path(root, folder, header).exists():
            return Path(root, folder)
    raise Unavailable(
        f"the virtual GPU needs a build of torch for CUDA, which brings {header} in {package}; "
        "`make test-cuda` installs one"
    )


def _compile(name: str, sources: list[Path], options: list[str]) -> Path:
    if sys.platform != "linux":
        raise Unavailable("the virtual GPU works only on Linux")
    if shutil.which("cc") is None:
        raise Unavailable("the virtual GPU needs a C compiler (cc)")
    linking = f"-Wl,-soname,{name},-Bsymbolic,-z,defs,--version-script={_SOURCES / 'exports.map'}"
    command = ["cc", *_FLAGS, *_WARNINGS, linking, *map(str, sources), *options]
    digest = hashlib.sha256(repr(command).encode())
    for path in sorted(_SOURCES.iterdir()):
        digest.update(path.read_bytes())
    library = _BUILT / digest.hexdigest()[:16] / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            unfinished = library.with_name("unfinished")
            subprocess.run([*command, "-o", unfinished], check=True)
            library.with_suffix("").unlink(missing_ok=True)
            library.with_suffix("").symlink_to(name)  # An earlier Triton links with -lcuda.
            unfinished.rename(library)
    return library
