"""A real run under each optimizer and grouping is converted, and goes on as the untouched run does."""

import optimizers
import pytest
from optimizers import SCRIPTS

IN_CI = {"8-bit AdamW", "Adafactor", "schedule-free AdamW", "Muon with Adam", "master weights", "layer norms frozen"}


@pytest.mark.parametrize("name", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.slow) for n in SCRIPTS])
def test_a_rescued_run_goes_on(name, tmp_path):
    report, untouched, rescued = optimizers.rescue(SCRIPTS[name], tmp_path, max_logit="auto", max_kl=10)
    assert not report.resume.lost
    assert rescued.rates == untouched.rates
    optimizers.assert_untouched_kept(untouched.states, rescued.states)
    gaps = rescued.losses - untouched.losses
    print(f"{name}: from a loss of {untouched.losses[0]:.2f}, the worst gap is {gaps.max():.3f}")
    assert len(gaps) == 20
    assert gaps.max() < 0.05
