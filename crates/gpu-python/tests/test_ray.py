import json
import os
import subprocess
import sys

import pytest
from folders import BENCHMARKS, TESTS, importing

# Ray probes a public address as it starts, so it gets a network with nothing but loopback.
OFFLINE = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# The second keeps it on loopback, on Linux too.
SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def test_unequal_workers_size_for_themselves_and_one_may_die(tmp_path):
    trial = subprocess.run([*OFFLINE, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"no network namespace can be made for Ray: {trial.stderr.strip()}")
    env = {**os.environ, **importing(TESTS, BENCHMARKS), **SETTINGS}
    command = [*OFFLINE, sys.executable, TESTS / "on_ray.py"]
    subprocess.run(command, env=env, cwd=tmp_path, check=True, timeout=900)

    rows = json.loads((tmp_path / "rows.json").read_text())
    assert sorted(rows) == [[n, n * n] for n in range(6000)]
    small, large = (
        [json.loads(line) for line in (tmp_path / f"{name}.log").read_text().splitlines()]
        for name in ("small", "large")
    )
    assert (tmp_path / "killed").exists()
    # A row takes 1 MiB, and the workers have 48 and 192.
    assert 24 <= max(call["size"] for call in small) <= 60
    assert 96 <= max(call["size"] for call in large) <= 204
