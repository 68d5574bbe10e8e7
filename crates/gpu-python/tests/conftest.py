import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in ("HEADROOM_BATCH_SIZE", "HEADROOM_FORCE_GRAPHS", "DP_INFER_BATCH_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def python():
    """Runs Python in a child, which can import the modules beside this one."""

    def run(*arguments, env=(), check=True):
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path, **dict(env)}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run
