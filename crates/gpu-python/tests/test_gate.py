import pytest
import torch

from gpu_headroom import compile_mode


@pytest.fixture
def capability(monkeypatch):
    return lambda *pair: monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: pair)


@pytest.mark.parametrize("pair", [(7, 0), (7, 5)])
def test_graphs_are_off_below_sm_80_unless_forced(capability, monkeypatch, pair):
    capability(*pair)
    assert compile_mode("reduce-overhead") == "default"
    assert compile_mode("max-autotune") == "max-autotune-no-cudagraphs"
    assert compile_mode("default") == "default"
    monkeypatch.setenv("HEADROOM_FORCE_GRAPHS", "1")
    assert compile_mode("reduce-overhead") == "reduce-overhead"


@pytest.mark.parametrize("pair", [(8, 0), (8, 6), (8, 9), (9, 0), (12, 0), (0, 0), ("?",)])
def test_graphs_stay_on_from_sm_80_and_on_an_unknown_device(capability, pair):
    capability(*pair)
    assert compile_mode("reduce-overhead") == "reduce-overhead"


def test_with_no_device_the_mode_stays():
    assert compile_mode("reduce-overhead", "cuda:99") == "reduce-overhead"
