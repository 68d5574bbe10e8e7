"""Builds the C++ shim against the installed torch, once for each release of it."""

import hashlib
import importlib.util
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

from gpu_headroom import _native

_SOURCES = Path(__file__).with_name("shim")
_TORCH = Path(torch.__file__).parent


def build(header: str) -> Path:
    """The shim as a shared library, from the cache if it is there. `header` is gpu_headroom.h."""
    command = [*command_for(_SOURCES / "allocator.cpp"), _native.__file__]
    sources = [header, *(source.read_text() for source in sorted(_SOURCES.iterdir()))]
    recipe = repr((command, torch.__version__, torch.version.git_version, sources))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpu-headroom")
    library = cache / f"torch-shim-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Ranks may build at once, and none must load half a file.
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            Path(folder, "gpu_headroom.h").write_text(header)
            built = Path(folder, library.name)
            _compile([*command, f"-I{folder}", "-o", str(built)])
            built.replace(library)
    return library


def command_for(source: Path) -> list[str]:
    """What compiles `source` into a shared library over torch's allocator interface."""
    return [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fno-plt", "-fno-semantic-interposition"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-isystem", str(_TORCH / "include")),
        *(word for folder in cuda_headers() for word in ("-idirafter", str(folder))),
        str(source),
        *(f"-L{_TORCH / 'lib'}", "-lc10", "-lc10_cuda"),
    ]


def cuda_headers() -> list[Path]:
    """The folders with CUDA's headers: those of torch's own wheels, and then a toolkit's."""
    major = str(torch.version.cuda).partition(".")[0]
    folders = [
        *(root / f"cu{major}/include" for root in _package("nvidia")),
        *(root / "cuda_runtime/include" for root in _package("nvidia")),
        # NVIDIA's runtime wheel lacks the crt folder that its headers need.
        *(root / "backends/nvidia/include" for root in _package("triton")),
        Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "include"),
    ]
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        if not any((folder / header).exists() for folder in folders):
            raise RuntimeError(f"use_pool() needs CUDA's {header}; set CUDA_HOME to a toolkit")
    return [folder for folder in folders if folder.exists()]


def _package(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(root) for root in (spec and spec.submodule_search_locations) or ()]


def _compile(command: list[str]) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        message = f"use_pool() needs a C++20 compiler, and there is no {command[0]}; set CXX"
        raise RuntimeError(message) from None
    except subprocess.CalledProcessError as error:
        raise RuntimeError(
            f"use_pool() could not build its shim against torch {torch.__version__}. It is "
            f"written for the allocator interface of torch 2.13 to 2.16.\n{error.stderr[:4000]}"
        ) from None
