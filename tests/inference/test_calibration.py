"""A quick part of the simulation-based calibration in examples/calibration."""

import numpy as np
import pandas as pd
import pytest
from cases import CASES, CURVE, SMALL, Case, predictors
from faults import FAULTS
from ranks import calibrate, departures

PROB = 0.999  # Of each of 22 quantities' bands, so about 2% of seeds would fail by chance.


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "replicates"),
    [
        (Case("collapsed", "gaussian", sizes=(SMALL,)), 60),
        (Case("whitened", "poisson", sizes=(SMALL,)), 40),
        (Case("nuts", "bernoulli", CURVE, (SMALL,)), 40),
    ],
    ids=["collapsed", "whitened", "nuts"],
)
def test_true_values_have_uniform_ranks(case, replicates):
    ranks = calibrate(case, replicates)

    assert len(ranks) == replicates
    assert departures(ranks, PROB).max() <= 1


@pytest.mark.long
def test_a_broken_sampler_is_caught():
    case, fault = FAULTS["no Jacobian for the log scales"]

    with fault:
        ranks = calibrate(case, 20)

    assert departures(ranks, PROB).max() > 1


@pytest.mark.long
def test_a_few_rows_with_a_formula_for_sigma_are_sampled():
    """Here the search for the coefficients fails if it starts from another mode's result."""
    y = [-420190, 3051814, -1664488, -255690, 1778348, -159686]
    y += [-392786, 1955925, -406649, 3273840, 333279, 325597]
    (case,) = (each for each in CASES if each.sigma)

    post = case.model(predictors(SMALL).assign(y=np.divide(y, 1e6))).sample(seed=0)

    assert post.engine == "whitened"
    assert not post.problems


def test_the_rank_test_sees_bias_and_wrong_widths():
    even = (np.arange(200) + 0.5) / 200
    ranks = pd.DataFrame({"right": even, "biased": even**2, "wide": 0.2 + 0.6 * even})

    assert (departures(ranks, PROB) > 1).to_dict() == {"right": False, "biased": True, "wide": True}


@pytest.mark.parametrize("replicates", [40, 200])
def test_the_rank_test_raises_false_alarms_at_its_stated_rate(replicates):
    ranks = pd.DataFrame(np.random.default_rng(1).random((replicates, 2000)))

    assert 0.003 < (departures(ranks, 0.99) > 1).mean() < 0.02
