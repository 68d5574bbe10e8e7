"""Prints what the reports carry. Under pytest-xdist it runs in another process than the tests."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pytest

_PEAKS_SHOWN = 10


class Property:
    """The names of a report's properties, which `--junitxml` stores."""

    HOST_PEAK = "host_peak_bytes"
    DEVICE_PEAK = "device_peak_bytes"
    LEAKED = "leaked_bytes"
    HOLDERS = "leak_holders"
    DID_NOT_FIT = "did_not_fit"
    COLLECTED = "held_after_collection"


def display_size(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


class Summary:
    def __init__(self) -> None:
        self._tests: dict[str, dict[str, Any]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            self._tests[report.nodeid] = dict(report.user_properties)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        if report.when == "call" and Property.DID_NOT_FIT in dict(report.user_properties):
            return "failed", "M", "DID NOT FIT"
        return None

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        # A summary that cannot be printed must not fail the run.
        with contextlib.suppress(OSError, ValueError):
            terminalreporter.section("memory")
            for line in self._lines(None if config.option.verbose > 0 else _PEAKS_SHOWN):
                terminalreporter.line(line)

    def _lines(self, peaks_shown: int | None) -> Iterator[str]:
        places = {Property.DEVICE_PEAK: "device", Property.HOST_PEAK: "host"}
        largest = sorted(self._tests.items(), key=lambda it: [-it[1].get(key, 0) for key in places])
        for name, found in largest[:peaks_shown]:
            peaks = [
                f"{display_size(found[key]):>10} {places[key]}" for key in places if key in found
            ]
            if peaks:
                yield f"peak {' '.join(peaks)}  {name}"
        for held in {found.get(Property.COLLECTED) for found in self._tests.values()} - {None}:
            yield f"taken before the first test: {held}"
        for name, found in self._tests.items():
            if Property.LEAKED in found:
                size = display_size(found[Property.LEAKED])
                yield f"left {size} behind: {name}, {found[Property.HOLDERS]}"
        for name, found in self._tests.items():
            if Property.DID_NOT_FIT in found:
                yield f"did not fit: {name}"
