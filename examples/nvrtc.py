"""Prints a kernel as PTX: python3 nvrtc.py PATH/TO/libnvrtc.so.12 KERNEL.cu > KERNEL.ptx"""

import ctypes
import re
import sys
from pathlib import Path

# The oldest architecture of CUDA 12. The driver compiles PTX for any later one.
ARCHITECTURE = b"--gpu-architecture=compute_50"
# That of CUDA 11.4, the oldest driver that the backend accepts. NVRTC writes its own, which an
# older driver refuses even where the code uses nothing new.
PTX_VERSION = "7.4"


def compile_to_ptx(nvrtc: ctypes.CDLL, source: Path) -> str:
    program = ctypes.c_void_p()

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, text)
        return text.value.decode()

    name = source.name.encode()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, 0, None, None):
        sys.exit("NVRTC cannot create a program")
    if nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(ARCHITECTURE)):
        sys.exit(fetch("ProgramLog"))
    return re.sub(r"(?m)^\.version .*$", f".version {PTX_VERSION}", fetch("PTX"))


if __name__ == "__main__":
    print(compile_to_ptx(ctypes.CDLL(sys.argv[1]), Path(sys.argv[2])).strip())
