"""Shows real torch a device where there is none: the stand-in driver, under a small runtime."""

import subprocess
from pathlib import Path

from gpu_headroom.torch import _shim

_RUNTIME = Path(__file__).parents[1] / "tests/stand_in_runtime.cpp"


def environment(library: Path, folder: Path) -> dict[str, str]:
    """The variables for a child process. `library` is a built libstand_in_cuda.so."""
    for name in ("libcuda.so", "libcuda.so.1"):
        (folder / name).symlink_to(library.resolve())
    headers = [f"-idirafter{headers}" for headers in _shim.cuda_headers()]
    runtime = folder / "runtime.so"
    command = ["c++", "-O1", "-shared", "-fPIC", *headers, str(_RUNTIME), f"-L{folder}", "-lcuda"]
    subprocess.run([*command, "-o", str(runtime)], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "LD_PRELOAD": str(runtime)}
