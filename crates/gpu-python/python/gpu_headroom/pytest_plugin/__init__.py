"""A pytest plugin for suites that use much memory. It does nothing without `--headroom`."""

import pytest

from gpu_headroom import _native


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpu-headroom")
    group.addoption(
        "--headroom",
        action="store_true",
        help="report each test's peak memory and leaks, and free memory between tests",
    )
    group.addoption(
        "--headroom-strict",
        action="store_true",
        help="as --headroom, and a test that leaves memory behind is an error",
    )
    group.addoption(
        "--headroom-leak",
        metavar="SIZE",
        type=_native.parse_size,
        default="4MiB",
        help="the least that counts as left behind (default: %(default)s)",
    )


def pytest_configure(config: pytest.Config) -> None:
    options = config.option
    if options.headroom or options.headroom_strict:
        from gpu_headroom.pytest_plugin._summary import Summary
        from gpu_headroom.pytest_plugin._sweep import Sweep

        config.pluginmanager.register(Sweep(max(options.headroom_leak, 1), options.headroom_strict))
        config.pluginmanager.register(Summary())
