"""Finding the trouble in a run's log, on generated logs whose story is known."""

import math
import random

import pytest

from qkconvert.diagnosis.log import Log

SEEDS = range(20)


def logged(seed, extra=lambda step: 0, rate=lambda step: 1e-3, every=1, steps=1000, noise=0.15):
    """A falling loss with a heavy tail of hard batches. As the Trainer does, an entry averages its steps."""
    chooser = random.Random(seed)
    losses = [
        2 + 3 * math.exp(-step / 150) + extra(step) + chooser.gauss(0, noise) + (chooser.random() < 0.02) * 4 * noise
        for step in range(1, steps + 1)
    ]
    entries = ((step, sum(losses[step - every : step]) / every) for step in range(every, steps + 1, every))
    return [{"step": step, "loss": loss, "learning_rate": rate(step), "grad_norm": 1.0} for step, loss in entries]


@pytest.mark.parametrize("every", [1, 10, 50])
def test_a_healthy_run_has_no_trouble(every):
    assert [Log(logged(seed, every=every)).trouble() for seed in SEEDS] == [None] * len(SEEDS)


@pytest.mark.parametrize("every", [1, 10, 50])
def test_a_jump_is_placed_and_the_rate_before_it_is_named(every):
    for seed in SEEDS:
        trouble = Log(
            logged(seed, lambda step: step > 702, lambda step: 0.04 if step > 700 else 0.003, every)
        ).trouble()
        assert 640 <= trouble.after <= 702 < trouble.by <= 702 + max(30, 2 * every)
        assert (trouble.until, trouble.rates) == (None, (0.003, 0.04))
        assert trouble.loss_after - trouble.loss_before == pytest.approx(1, abs=0.45)


def test_a_loss_that_turns_in_the_warm_up_gets_a_rate_from_before_the_turn():
    for seed in SEEDS:
        trouble = Log(logged(seed, lambda step: max(0, step - 600) / 200, lambda step: step * 1e-5)).trouble()
        assert 0.004 < trouble.rates[0] < 0.0065
        assert trouble.after < 660


def test_a_spike_that_passed_is_told_from_one_that_lasts_and_no_rate_is_blamed():
    for seed in SEEDS:
        trouble = Log(logged(seed, lambda step: 3 * (600 < step <= 620))).trouble()
        assert (trouble.after <= 600 < trouble.by, 615 <= trouble.until < 700, trouble.rates) == (True, True, None)


def test_nan_shows_in_the_gradient_norm_but_a_skipped_step_is_none():
    log = logged(0)
    log[300]["grad_norm"] = log[-1]["grad_norm"] = math.inf
    assert Log(log).trouble() is None
    for entry in log[800:]:
        entry |= {"loss": 0.0, "grad_norm": math.nan}
    trouble = Log(log).trouble()
    assert (trouble.kind, trouble.after, trouble.by) == ("nan", 800, 801)


def test_entries_of_other_kinds_are_passed_over():
    log = [{"step": 5, "eval_loss": 9}, {"loss": 1}, {"step": 6, "loss": "2.5", "note": None}, {"step": 7, "loss": []}]
    assert (Log(log).at(4), Log(log).at(9).loss, Log(log).trouble()) == (None, 2.5, None)
