"""A real run under each optimizer and grouping is converted, and goes on as the untouched run does."""

import optimizers
import pytest
import torch
from optimizers import SCRIPTS

IN_CI = {"8-bit AdamW", "schedule-free AdamW", "layer norms frozen"}


@pytest.mark.parametrize("name", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.slow) for n in SCRIPTS])
@torch.compiler.set_stance("force_eager")  # torchao would compile its step for each shape
def test_a_rescued_run_goes_on(name, tmp_path):
    report, untouched, rescued = optimizers.rescue(SCRIPTS[name], tmp_path, max_logit="auto", max_kl=10)
    assert not report.resume.lost
    assert rescued.rates == untouched.rates
    optimizers.assert_untouched_kept(untouched.states, rescued.states)
    gaps = rescued.losses - untouched.losses
    print(f"{name}: from a loss of {untouched.losses[0]:.2f}, the worst gap is {gaps.max():.3f}")
    assert len(gaps) == 20
    if name == "slower embeddings" and gaps.median() < 0.01 and (gaps > 0.05).sum() in (1, 2):
        pytest.xfail("Two batches each have a row of '=', on which the two runs differ by over 1.")
    assert gaps.max() < 0.05
