"""`gpu-headroom explain` on what Python's own pickler writes, and its page in Chromium."""

import json
import os
import pickle
import pty
import re
import shutil
import subprocess

import pytest
import snapshots
from playwright.sync_api import sync_playwright

PROGRAM = os.environ.get("HEADROOM_PROGRAM", "target/debug/gpu-headroom")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def explain(tmp_path):
    def run(snapshot, *flags, protocol=4, stderr=None):
        path = tmp_path / "run.pickle"
        path.write_bytes(pickle.dumps(snapshot, protocol))
        return subprocess.check_output([PROGRAM, "explain", path, *flags], stderr=stderr)

    return run


@pytest.fixture
def show(browser, explain, tmp_path):
    """Opens a snapshot's page offline. It may load nothing, and report no error."""
    path, complaints = tmp_path / "run.html", []

    def open_page(snapshot, **options):
        explain(snapshot, "--html", path)
        assert path.stat().st_size < 5_000_000
        page = browser.new_page(offline=True, viewport={"width": 1280, "height": 800}, **options)
        for trouble in ("pageerror", "console", "dialog"):
            page.on(trouble, lambda complaint: complaints.append(complaint))
        page.on("request", lambda r: r.url == path.as_uri() or complaints.append(r.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    assert not complaints


def contrast(page, selector, painted):
    def luminance(selector, painted):
        colour = page.eval_on_selector(selector, f"e => getComputedStyle(e).{painted}")
        parts = [(int(part) / 255) ** 2.2 for part in re.findall(r"\d+", colour)]
        return 0.2126 * parts[0] + 0.7152 * parts[1] + 0.0722 * parts[2] + 0.05

    ink, paper = luminance(selector, painted), luminance("body", "backgroundColor")
    return ink / paper


def test_every_protocol_gives_the_same_answer(explain):
    answers = {explain(snapshots.leaking(), "--json", protocol=n) for n in (2, 3, 4, 5)}
    (answer,) = map(json.loads, answers)
    assert [(leak["file"], leak["line"]) for leak in answer["leaks"]] == [("train.py", 57)]
    assert answer["leaks"][0]["bytes_per_step"] == 786 * snapshots.MIB


def test_a_terminal_gets_a_progress_bar(explain, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    explain(snapshots.healthy(), stderr=terminal)
    os.close(terminal)
    assert b"reading" in os.read(screen, 4096)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_is_readable(show, scheme):
    page = show(snapshots.leaking(), color_scheme=scheme)
    assert "too big" in page.inner_text(".finding h2")
    inks = [
        ("h1", "color"),
        ("figcaption", "color"),
        ("svg text", "fill"),
        ("svg circle", "fill"),
        ("svg [stroke='#CC2222']", "stroke"),
    ]
    for selector, painted in inks:
        ratio = contrast(page, selector, painted)
        assert (ratio if scheme == "dark" else 1 / ratio) > 4.5, selector
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280
    assert page.locator("#layout .c0").last.bounding_box()["width"] > 0


def test_a_healthy_run_has_no_mark(show):
    page = show(snapshots.healthy())
    assert page.locator("svg [stroke='#CC2222'], #failures").count() == 0
    assert "No request failed" in page.inner_text(".finding")


def test_the_table_sorts_by_value_and_by_name(show):
    page = show(snapshots.leaking())

    def sorted_by(heading, column):
        page.click(f"#lines th:has-text('{heading}')")
        return page.locator(f"#lines td:nth-child({column})").all()

    most = [int(cell.get_attribute("data-value")) for cell in sorted_by("Most held", 5)]
    assert most == sorted(most, reverse=True) and len(set(most)) > 3
    assert [int(cell.get_attribute("data-value")) for cell in sorted_by("Most held", 5)] == most[
        ::-1
    ]
    names = [cell.inner_text() for cell in sorted_by("Line", 1)]
    assert names == sorted(names)


def test_pointing_at_the_plot_gives_its_figures(show):
    page = show(snapshots.leaking())
    page.hover("svg")
    assert re.fullmatch(r"event \d+: .* GiB live, .* GiB reserved", page.inner_text("output"))


def test_names_stay_text(show):
    names = ["</script><script>alert(1)", "<img src=x onerror=f()>", "\"' onclick='f()", "&lt;<!--"]
    page = show(snapshots.named(names))
    shown = [cell.inner_text() for cell in page.locator("#lines .name").all()]
    assert shown == [f"{name}:{line} in {name}" for line, name in enumerate(names, 1)]
    assert page.locator("img, [onclick]").count() == 0
    assert page.locator("script").count() == 1


def test_the_page_names_no_user(show):
    device = snapshots.Device(4 * snapshots.MIB)
    device.alloc(4 * snapshots.MIB, [snapshots.frame("/home/lovelace/job/a.py", 1, "main")])
    page = show(snapshots.train(device, steps=0))
    assert page.inner_text("#lines .name") == "a.py:1 in main"
    assert "lovelace" not in page.content()


def test_many_long_names_keep_the_page_small(show):
    page = show(snapshots.named(['"' * 5000] * 4000))
    assert "first 400 of 4000" in page.inner_text("body")
