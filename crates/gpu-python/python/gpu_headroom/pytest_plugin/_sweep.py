"""Measures each test and cleans up after it. What it finds travels on the test's reports."""

import contextlib
import sys
import traceback
from collections.abc import Generator
from typing import Any, NamedTuple

import pytest

from gpu_headroom._failures import chain, classify
from gpu_headroom._memory import release_cached_memory
from gpu_headroom.pytest_plugin import _usage
from gpu_headroom.pytest_plugin._census import Block, take_census
from gpu_headroom.pytest_plugin._holders import name_holders
from gpu_headroom.pytest_plugin._summary import Property, display_size
from gpu_headroom.pytest_plugin._usage import Usage

_HOLDERS_SHOWN = 3


class Leak(NamedTuple):
    size: int
    holders: str


class Sweep:
    def __init__(self, least_leak: int, is_strict: bool) -> None:
        self._least_leak, self._is_strict = least_leak, is_strict
        # The blocks that some test, fixture or import has answered for.
        self._known: set[Block] | None = None
        self._start = self._allowed = self._peak = Usage(0, 0)
        self._has_host_peak = False
        self._fixtures: dict[object, Usage] = {}
        self._errors: list[BaseException] = []
        self._findings: list[tuple[str, object]] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        # A test may leave the device in a state where every call fails.
        with contextlib.suppress(RuntimeError):
            if self._known is None:
                self._look_at_collection(item)
            # Memory that malloc holds idle would serve the test without showing.
            release_cached_memory(thoroughly=False)
            self._start = self._allowed = self._peak = _usage.in_use()
            self._has_host_peak = _usage.reset_peaks()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        """What a fixture keeps for later tests is no leak."""
        if fixturedef.scope == "function":
            return (yield)
        before = _usage.in_use()
        try:
            return (yield)
        finally:
            taken = self._fixtures[fixturedef] = _usage.in_use().above(before)
            self._allowed = self._allowed.above(Usage(0, 0).above(taken))
            if max(taken) >= self._least_leak:
                # A census takes memory, which is no part of the test's peak.
                self._note_peak()
                self._known = set(take_census())
                release_cached_memory(thoroughly=False)
                _usage.reset_peaks()

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._allowed = self._allowed.above(self._fixtures.pop(fixturedef, Usage(0, 0)))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and not isinstance(call.excinfo.value, pytest.skip.Exception):
            self._errors.append(call.excinfo.value)
            if report.failed and _is_lack_of_memory(call.excinfo.value):
                report.user_properties.append((Property.DID_NOT_FIT, True))
                self._findings.append((Property.DID_NOT_FIT, True))
        if call.when == "teardown":
            with contextlib.suppress(RuntimeError):
                self._conclude(item, report)
            report.user_properties += self._findings
            self._findings = []
        return report

    def _look_at_collection(self, item: pytest.Item) -> None:
        release_cached_memory()
        if held := self._find_new(item, growth=0):
            text = f"{display_size(held.size)}, {held.holders}"
            self._findings.append((Property.COLLECTED, text))

    def _conclude(self, item: pytest.Item, report: pytest.TestReport) -> None:
        self._note_peak()
        peak = self._peak.above(self._start)
        if self._has_host_peak:
            self._findings.append((Property.HOST_PEAK, max(peak.host, 0)))
        if peak.device > 0:
            self._findings.append((Property.DEVICE_PEAK, peak.device))
        # pytest would drop the fixtures' values only after this report.
        getattr(item, "funcargs", {}).clear()
        if has_failed := bool(self._errors):
            _forget(self._errors)
        release_cached_memory(thoroughly=has_failed)
        # Collecting garbage takes far longer than most tests, so it waits for a reason.
        if self._growth() >= self._least_leak:
            release_cached_memory()
        growth = self._growth()
        if growth >= self._least_leak and (leak := self._find_new(item, growth)):
            self._findings += [(Property.LEAKED, leak.size), (Property.HOLDERS, leak.holders)]
            if self._is_strict and report.passed:
                report.outcome = "failed"
                report.longrepr = f"left {display_size(leak.size)} behind, {leak.holders}"

    def _note_peak(self) -> None:
        self._peak = Usage(*map(max, self._peak, _usage.peaks()))

    def _growth(self) -> int:
        return max(_usage.in_use().above(self._allowed))

    def _find_new(self, item: pytest.Item, growth: int) -> Leak | None:
        """Growth alone is no evidence: imports and libraries' workspaces cause it too."""
        census = take_census()
        new = {block: census[block] for block in census.keys() - (self._known or set())}
        self._known = set(census)
        size = sum(block.size for block in new)
        graphs = {block: owners for block, owners in new.items() if block.has_graph}
        if size < self._least_leak:
            new, size = graphs, growth if graphs else 0
        if size < self._least_leak:
            return None
        # Small ones would make the search visit every object in the process.
        least = max(block.size for block in new) // 100
        sought = {block: new[block] for block in new if block.size >= least or block.has_graph}
        suspects = [getattr(item, name, None) for name in ("module", "instance")]
        return Leak(size, "held by " + "; ".join(name_holders(sought, suspects)[:_HOLDERS_SHOWN]))


def _is_lack_of_memory(error: BaseException) -> bool:
    is_wrong = isinstance(error, AssertionError | pytest.fail.Exception)
    return not is_wrong and classify(error).class_ in ("device_oom", "host_oom")


def _forget(errors: list[BaseException]) -> None:
    """Frees the failed frames, which pytest keeps for a debugger and for failed fixtures."""
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    while errors:
        for link in chain(errors.pop()):
            traceback.clear_frames(link.__traceback__)
            for frame, _ in traceback.walk_tb(link.__traceback__):
                # Before Python 3.13 a frame keeps a copy of its locals until they are read again.
                frame.f_locals  # noqa: B018
