"""Which 4-bit layers are taken, given their timings."""

import pytest

from tiletune import TiletuneError

pytest.importorskip("torch")

from tiletune.integrations.vllm.step_choice import Steps, slowdown_limit_percent
from tiletune.integrations.vllm.timing import Timing

SIZES = (1, 16, 256, 4096)


def timed(*ratios, extra_host_us=0):
    """Ours over vLLM's, at each size. vLLM takes 10 + m us on the GPU, and 20 on the host."""
    return {
        m: Timing(ratio * (10 + m), 10 + m, 20 + extra_host_us, 20)
        for m, ratio in zip(SIZES, ratios, strict=True)
    }


def declined(limit=1, counts=(), graph_tokens=256, **timings):
    return Steps(timings, dict.fromkeys(timings, 1) | dict(counts), graph_tokens).decline(limit)


def test_a_faster_decode_does_not_pay_for_a_slower_prefill():
    timings = timed(0.8, 0.8, 0.9, 1.025)
    assert declined(up=timings) == {
        "up": "the 4-bit products of a step would take 2.5% longer at m = 4096; "
        "TILETUNE_MAX_SLOWDOWN=3 accepts that"
    }
    assert declined(3, up=timings) == declined(up=timed(0.8, 0.8, 0.9, 1.005)) == {}


def test_one_layer_pays_for_another_at_the_same_size():
    timings = {"up": timed(0.8, 0.8, 0.9, 1.05), "down": timed(0.9, 0.9, 0.9, 0.95)}
    assert declined(**timings) == {}
    assert list(declined(counts={"up": 3}, **timings)) == ["up"]


def test_a_layer_that_gains_nothing_is_left_at_any_limit():
    reasons = declined(100, up=timed(0.9, 1, 1, 1.1), down=timed(0.9, 0.9, 0.9, 0.9))
    assert reasons == {"up": "it was timed no faster than vLLM over all sizes"}


def test_the_host_counts_only_where_it_bounds_a_step_outside_a_graph():
    timings = timed(0.8, 0.8, 0.8, 0.8, extra_host_us=5)
    assert declined(graph_tokens=1, up=timings) == {}
    assert "25.0% longer at m = 1;" in declined(graph_tokens=0, up=timings)["up"]


@pytest.mark.parametrize(("text", "percent"), [("", 1), ("0", 0), ("2.5", 2.5), ("5%", 5)])
def test_the_limit_is_a_percentage(monkeypatch, text, percent):
    monkeypatch.setenv("TILETUNE_MAX_SLOWDOWN", text)
    assert slowdown_limit_percent() == percent


@pytest.mark.parametrize("text", ["-1", "nan", "some"])
def test_another_limit_is_refused(monkeypatch, text):
    monkeypatch.setenv("TILETUNE_MAX_SLOWDOWN", text)
    with pytest.raises(TiletuneError, match="give a percentage"):
        slowdown_limit_percent()
