"""`python __main__.py PLAN SCRIPT ...`: makes one dry run, as `gpu-fit` plans it."""

import importlib
import os
import sys

if __name__ == "__main__":
    home, package = os.path.split(os.path.dirname(os.path.abspath(__file__)))
    # Python put this folder first, where its modules would hide the user's.
    search_path = [entry for entry in sys.path if entry != os.path.join(home, package)]
    sys.path[:] = [home]
    importlib.import_module(package)
    sys.path[:] = search_path
    importlib.import_module(f"{package}.run").main()
