"""The `gpu-headroom` command."""

import signal
import sys

from gpu_headroom import _native


def main() -> int:
    # Python's handler only sets a flag, which nothing reads while the Rust program runs.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["gpu-headroom", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
