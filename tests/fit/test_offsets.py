"""Qwen2's huge key biases: out of the ceiling, yet right at the far end of the context."""

import pytest
import tiny
from offsets import kl_over, with_offsets

import qkconvert


@pytest.mark.parametrize(("theta", "context"), [(1e5, 8192), (1e6, 32768), (1e9, 256)])
@pytest.mark.parametrize("style", ["qwen3", "per-head"])
def test_they_leave_the_ceiling_and_still_act_at_long_range(tmp_path, out, theta, context, style):
    source = with_offsets(tmp_path / "source", theta, context)
    report = tiny.convert(source, out, style=style)
    assert (report.passed, report.cooling) == (True, None)
    assert report.layers[0].ceiling < report.layers[0].source_peak / 20
    assert max(kl_over(96, source, out), kl_over(context, source, out)) < 0.004


def test_merely_removing_them_fails_the_self_check(tmp_path, out, monkeypatch):
    monkeypatch.setattr("qkconvert.fit.offsets._Term._error", lambda *_: 0)
    source = with_offsets(tmp_path / "source", 1e5, 8192)
    report = tiny.convert(source, out, max_kl=0.002)
    assert report.kl < 0.002 < kl_over(8192, source, out) / 2
    assert "at distances of up to 8,192" in report.failures()[0]
    assert not qkconvert.verify(source, out, tokens=256, max_kl=0.002).passed


def test_an_offset_that_turns_too_far_to_rebuild_stays(tmp_path, out):
    source = with_offsets(tmp_path / "source", 1e5, 2**18)
    report = tiny.convert(source, out, max_logit="none")
    assert report.layers[0].ceiling > report.layers[0].source_peak / 2
    assert kl_over(2**18, source, out) < 0.1
