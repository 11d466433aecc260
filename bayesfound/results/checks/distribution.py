"""Whether the responses have the distribution that the family gives them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.families import FAMILIES
from bayesfound.results.checks.findings import LEVEL, Finding
from bayesfound.results.checks.residuals import MOST_SQUARE, Counts, Residuals, spread_ties

_FEWEST_ROWS = 20
_LOG_ODDS = np.arange(-6.0, 7.0)
_LEAST_SD = 1e-6  # Of residuals that have a shape.
_COVERAGE = 0.8
_DISPERSION_SHRINKAGE = 2 / 3  # With less, a close fit passes for underdispersion.
# With many rows any flaw is significant, so it must also be this large.
_UNIFORM_GAP, _COVERAGE_GAP, _LOG_ODDS_GAP = 0.03, 0.05, 0.15
_SKEWNESS, _EXCESS_KURTOSIS = 0.5, 1
_TOO_FEW_ZEROS = 0.7
_MORE_DISPERSED = {
    "poisson": "negative_binomial",
    "zero_inflated_poisson": "zero_inflated_negative_binomial",
    "hurdle_poisson": "hurdle_negative_binomial",
    "binomial": "beta_binomial",
}
_UNDERDISPERSION, _OVERDISPERSION, _EXCESS_ZEROS = 0.6, 1.15, 1.05


def check_distribution(residuals: Residuals) -> Iterator[Finding]:
    family = residuals.response.family
    if family.is_continuous and family.is_believed:
        if len(residuals.table) >= _FEWEST_ROWS and residuals.normal.std() > _LEAST_SD:
            yield _check_shape(residuals)
            yield from [_check_coverage(residuals)] if residuals.are_unseen else []
    elif residuals.counts:
        yield _check_dispersion(residuals, residuals.counts)
        yield _check_zeros(residuals, residuals.counts)
    elif residuals.forecasts:
        yield _check_calibration(residuals, *residuals.forecasts)


def check_uniform(ranks: Array) -> Finding:
    """Test leave-one-out ranks, where nothing more is known of the family."""
    from scipy import stats

    result = stats.kstest(spread_ties(ranks), "uniform")
    measured = f"off by up to {result.statistic:.3f} from uniform"
    return Finding("LOO-PIT", measured, float(result.pvalue)).failing(
        result.pvalue < LEVEL and result.statistic > _UNIFORM_GAP,
        "The observations do not follow their leave-one-out predictive distributions.",
        "If too many are extreme, allow overdispersion or heavier tails; if too few, less noise.",
    )


def _check_shape(residuals: Residuals) -> Finding:
    from scipy import stats

    values = residuals.normal
    skew, tails = float(stats.skew(values)), float(stats.kurtosis(values))
    is_skewed = stats.skewtest(values).pvalue, abs(skew) > _SKEWNESS
    is_heavy = stats.kurtosistest(values, alternative="greater").pvalue, tails > _EXCESS_KURTOSIS
    failed = [2 * p < LEVEL and is_large for p, is_large in (is_skewed, is_heavy)]
    p = min(1.0, 2 * min(is_skewed[0], is_heavy[0]))
    return Finding("shape", f"skewness {skew:z.2f}, excess kurtosis {tails:z.2f}", p).failing(
        any(failed),
        f"The residuals are {' and '.join(np.compress(failed, ['skewed', 'heavy-tailed']))}, so "
        "intervals for new observations will miss.",
        _shape_remedy(residuals),
    )


def _shape_remedy(residuals: Residuals) -> str:
    response = residuals.response
    if response.is_censored and response.family.ends[0] == 0:
        return "Compare the families 'weibull', 'lognormal', 'loglogistic' and 'cox'."
    observed = response.observed(residuals.table)
    if observed.min() == 0 and np.count_nonzero(observed == 0) > 1:
        return "For amounts with exact zeros use family='tweedie' or 'hurdle_gamma'."
    return (
        "Look for outliers. For heavy tails use family='student_t'; for skewed amounts, "
        "family='gamma' or log(y); for other skewed numbers 'sinh_arcsinh', and for maxima 'gev'."
    )


def _zeros_remedy(residuals: Residuals, prefix: str) -> str:
    family = residuals.response.family
    if family.zero_share:
        return f"give {family.zero_share} a formula, or use a hurdle family."
    name = f"{prefix}_{family.name}"
    return (
        f"use family={name!r}." if name in FAMILIES else "model the zeros apart, with 'bernoulli'."
    )


def _check_coverage(residuals: Residuals) -> Finding:
    """On rows that the fit has not seen, level and scale can be wrong too."""
    inside = np.mean(np.abs(residuals.uniform - 0.5) < _COVERAGE / 2)
    error = np.sqrt(_COVERAGE * (1 - _COVERAGE) * residuals.inflation / len(residuals.table))
    p = float(2 * special.ndtr(-abs(inside - _COVERAGE) / error))
    return Finding("coverage", f"{inside:.0%} lie in their {_COVERAGE:.0%} intervals", p).failing(
        p < LEVEL and abs(inside - _COVERAGE) > _COVERAGE_GAP,
        f"The {_COVERAGE:.0%} intervals hold {inside:.0%} of the responses.",
        "These rows differ from the training rows, or the family does not suit them. Refit with "
        "rows like these.",
    )


def _check_dispersion(residuals: Residuals, counts: Counts) -> Finding:
    """Refer the capped squares' sum to the gamma distribution with its simulated moments."""
    total = counts.squares.clip(max=MOST_SQUARE).sum() / residuals.shrinkage
    mean, variance = counts.mean.sum(), counts.variance.sum() / residuals.shrinkage + 1e-12
    above = special.gammaincc(mean**2 / variance, total * mean / variance)
    p, ratio = float(2 * min(above, 1 - above)), counts.squares.mean() / residuals.shrinkage
    finding = Finding("dispersion", f"the variance is {ratio:.2f} times the model's", p)
    if total < mean:
        return finding.failing(
            p < LEVEL
            and total < _UNDERDISPERSION * mean
            and residuals.shrinkage > _DISPERSION_SHRINKAGE,
            f"The counts are underdispersed: their variance is {ratio:.2f} times the model's, so "
            "intervals are too wide.",
            "If they have an upper limit, use family='binomial'; or model them as numbers.",
        )
    family = residuals.response.family
    wider = _MORE_DISPERSED.get(family.name)
    return finding.failing(
        p < LEVEL and total > _OVERDISPERSION * mean,
        f"The counts show overdispersion: their variance is {ratio:.1f} times the model's, so "
        "intervals are too narrow.",
        (f"Use family={wider!r}, or add" if wider else "Add")
        + " a term that explains it, such as (1|g) for rows that belong together.",
    )


def _check_zeros(residuals: Residuals, counts: Counts) -> Finding:
    seen, expected = np.sum(residuals.response.observed(residuals.table) == 0), counts.zeros.sum()
    variance = residuals.inflation * counts.zeros @ (1 - counts.zeros) + 1e-12
    # A Poisson count with the same variance has the right skewness when zeros are rare.
    excess = variance + seen - expected
    p = float(special.gammainc(excess, variance)) if excess > 0 else 1.0
    finding = Finding("zeros", f"{seen:,} seen, {expected:,.1f} expected", p)
    if seen < expected:
        p = float(special.gammaincc(max(excess, 0) + 1, variance)) if excess > -1 else 0.0
        p = max(p, float(special.ndtr((seen + 0.5 - expected) / variance**0.5)))
        return replace(finding, p=min(1.0, 2 * p)).failing(
            2 * p < LEVEL and seen < _TOO_FEW_ZEROS * expected * residuals.shrinkage,
            f"There are too few zeros: {seen:,}, where the model expects {expected:,.0f}.",
            "If a zero could not have been seen, write truncated(y, lower=1). Otherwise "
            * (not seen)
            + "Try to " * bool(seen)
            + _zeros_remedy(residuals, "hurdle"),
        )
    return finding.failing(
        # Shrunken effects expect too few.
        p < LEVEL and seen * residuals.shrinkage > _EXCESS_ZEROS * expected,
        f"There are excess zeros: {seen:,}, where the model expects {expected:,.0f}.",
        "If the counts are overdispersed too, deal with that first. Otherwise "
        + _zeros_remedy(residuals, "zero_inflated"),
    )


def calibration(outcomes: Array, chances: Array) -> Array:
    """Return rows (weight, Σ chance, Σ outcome, variance of their gap), by even log odds.

    A forecast is shared between the two steps around it. With hard bins, held-out forecasts that
    differ only through their own outcomes would be sorted by those.
    """
    places = special.logit(chances).clip(_LOG_ODDS[0], _LOG_ODDS[-1])
    rows = []
    for step in _LOG_ODDS:
        shares = np.maximum(1 - np.abs(places - step), 0)
        variance = shares**2 @ (chances * (1 - chances))
        rows.append([shares.sum(), shares @ chances, shares @ outcomes, variance])
    return np.array(rows)


def _check_calibration(residuals: Residuals, outcomes: Array, chances: Array) -> Finding:
    weights, expected, seen, variances = np.vstack(
        list(map(calibration, outcomes, chances, strict=True))
    ).T
    # Held-out forecasts lean on each other's outcomes.
    variances = residuals.inflation * variances + 1 + residuals.edf * weights / weights.sum()
    gaps = seen - expected
    worst, error = np.argmax(gaps**2 / variances), np.abs(gaps).sum() / weights.sum()
    p = float(special.chdtrc(np.count_nonzero(weights > 1) or 1, (gaps**2 / variances).sum()))
    said, found = (values[worst] / max(weights[worst], 1e-12) for values in (expected, seen))
    return Finding("calibration", f"probabilities are off by {error:.3f} on average", p).failing(
        p < LEVEL and abs(found - said) > _LOG_ODDS_GAP * said * (1 - said),
        f"The probabilities are miscalibrated: outcomes that are given {said:.0%} happen "
        f"{found:.0%} of the time.",
        "Let the model bend, with s() or an interaction, or try another link. On new rows, check "
        "that the classes are as common as in training.",
    )
