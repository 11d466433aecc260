"""Simulation-based calibration (Talts and others 2018), judged by the ranks' ECDF.

Draw parameters from the prior and a response given them, and then sample the posterior. If the
sampler is right, the rank of each true value among its draws is uniform.
"""

import warnings
from functools import cache

import numpy as np
import pandas as pd
from cases import placeholder, predictors
from scipy import stats

import bayesfound as bf

KEPT = 100  # Draws are thinned to this many, so that they are nearly independent.
RUNS = {
    "collapsed": {"chains": 4, "draws": 250},
    "whitened": {"chains": 4, "draws": 250},
    "nuts": {"chains": 1, "draws": 500, "warmup": 300, "target_accept": 0.9},
}
_INTERNAL = ("z[", "local[", "coef[", "centred_", "partial_")


def calibrate(case, replicates, seed=0):
    """Return a row for each replicate, with each quantity's true rank on a scale from 0 to 1."""
    rng, ranks = np.random.default_rng(seed), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bf.BayesfoundWarning)  # Runs this short have a low ESS.
        for rows in case.sizes:
            for table, truth in _simulations(case, rows, replicates // len(case.sizes), rng):
                run = RUNS[case.engine] | {"seed": int(rng.integers(2**32)), "progress": False}
                post = case.model(table).sample(engine=case.engine, **run)
                draws = _quantities(_parameters(post), _means(post), table)
                below = (draws.iloc[:: len(draws) // KEPT] < truth).sum()
                ranks.append((below + rng.random(len(below))) / (KEPT + 1))
    return pd.DataFrame(ranks)


def departures(ranks, prob):
    """Return how far each column's ECDF goes toward its simultaneous band. Beyond 1 is outside."""
    points, lower, upper = _band(len(ranks), prob)

    def departure(values):
        gap = stats.ecdf(values).cdf.evaluate(points) - points
        return (gap / np.where(gap > 0, upper - points, lower - points)).max()

    return ranks.apply(departure)


@cache
def _band(count, prob):
    """Return points, and bounds that a uniform ECDF stays within at all of them with `prob`.

    The bounds are binomial quantiles, at a level found by simulation (Säilynoja and others 2022).
    """
    places, rng = np.arange(count - 1), np.random.default_rng(0)
    points, counts = (places + 1) / count, np.arange(count + 1)[:, None]
    below = stats.binom(count, points)
    tails = np.minimum(below.cdf(counts), below.sf(counts - 1))
    cells = rng.multinomial(count, np.full(count, 1 / count), round(10 / (1 - prob)))
    level = np.quantile(tails[cells.cumsum(axis=1)[:, :-1], places].min(axis=1), 1 - prob)
    lower, upper = below.ppf(level) / count, below.isf(level) / count
    # Where the band meets 0 or 1, nothing can leave it.
    lower = np.where((lower > 0) & (lower < 1), lower, -np.inf)
    return points, lower, np.where((upper > 0) & (upper < 1), upper, np.inf)


def _simulations(case, rows, count, rng):
    """Yield tables whose response is from the prior, each with the truth behind it."""
    table = case.observed(predictors(rows), placeholder(case.family, rows))
    total = count * {"hinge": 400, "ordinal": 6}.get(case.family, 2)
    prior = case.model(table).sample_prior(total, 1, seed=int(rng.integers(2**32)))
    parameters, means = _parameters(prior), _means(prior)
    if case.family == "hinge":
        responses, is_usable = _hinge_responses(means, rng)
    else:
        responses = prior.predict_draws(kind="observation").to_numpy()[0]
        # Choosing by the response alone leaves each posterior, and so the ranks, as they are.
        is_usable = np.array([_is_usable(case.family, y) for y in responses])
    for i in np.flatnonzero(is_usable)[:count]:
        own = case.observed(table, responses[i])
        yield own, _quantities(parameters.iloc[[i]], means[[i]], own).iloc[0]


def _is_usable(family, y):
    if family == "categorical":
        return len(set(y)) == 3
    if family == "ordinal":  # The intercept is at the cut nearest the median: here, the first.
        return (y.astype(int) == 0).sum() > (y.astype(int) == 2).sum()
    if family == "hurdle_beta":
        y = y[y > 0]
    return not family.endswith("beta") or ((y > 0) & (y < 1)).all()


def _hinge_responses(margins, rng):
    """Draw from prior × exp(−loss) by rejection, since its two weights do not sum to 1."""
    weights = np.exp(-np.maximum(0, [1 + margins, 1 - margins]))
    chance = (weights.sum(axis=0) / (1 + np.exp(-2))).prod(axis=1)
    responses = rng.random(margins.shape) < weights[1] / weights.sum(axis=0)
    return responses.astype(int), rng.random(len(margins)) < chance


def _parameters(fit):
    """Return draws of every coefficient and scale, and of the first group's effects."""
    sites = {name: x for name, x in fit.samples().items() if not name.startswith(_INTERNAL)}
    columns = dict(zip(fit.coef.index, sites.pop("coef").T, strict=True))
    for name, values in sites.items():
        values = values[:, 0] if name.startswith("effects[") else values
        columns[name] = values[:, -1] if values.ndim > 1 else values
    return pd.DataFrame(columns)


def _means(fit):
    """Return draws of each row's mean, or of its last class's probability: (draws, rows)."""
    means = fit.predict_draws().to_numpy()
    return np.concatenate(means[..., -1] if means.ndim == 4 else means)


def _quantities(parameters, means, table):
    """The misfit catches a sampler that ignores the data (Modrák and others 2023)."""
    misfit = np.square(means - table["y"].to_numpy(float)).sum(axis=1)
    return parameters.assign(prediction=means[:, 0], misfit=misfit)
