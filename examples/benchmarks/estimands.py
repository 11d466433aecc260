"""Averages over many rows, beside the same average made by hand from `predict_draws`."""

import numpy as np
from measure import cell, compare, measured, require_agreement, row
from workloads import ADDITIVE, additive

import bayesfound as bf

ROWS, AREAS, ROWS_AT_ONCE = 100_000, 50, 10_000


def contrasting(by_hand):
    """The posterior is of a tenth of the rows, so that it is wide, which is the harder case."""
    table = additive(ROWS, "bernoulli")
    table["t"] = np.random.default_rng(1).choice(["control", "treated"], ROWS)
    formula = ADDITIVE.replace("~", "~ t * a +")
    fit = bf.Model(formula, table[: ROWS // 10], family="bernoulli").sample(seed=0)

    def averaged(level):
        parts = (table[i : i + ROWS_AT_ONCE].assign(t=level) for i in range(0, ROWS, ROWS_AT_ONCE))
        return np.mean([fit.predict_draws(part).to_numpy().mean(axis=2) for part in parts], axis=0)

    if by_hand:
        return lambda: averaged("treated") - averaged("control")
    return lambda: fit.means("t", data=table).contrast().draws.to_numpy()[..., 0]


def contrast(options, folder):
    ours = measured("bayesfound", contrasting, False)
    peer = measured("`predict_draws` by hand", contrasting, True, repeats=1)
    require_agreement(
        peer, np.sqrt(np.mean((ours.answer - peer.answer) ** 2)) / peer.answer.std(), 0.05
    )
    compare("An average contrast, 100,000 binary rows", ours, [peer], 10)


def poststratifying():
    """Five of the areas are not in the survey, and no two cells are alike."""
    survey, census = additive(5000, "bernoulli", AREAS - 5), additive(ROWS, groups=AREAS, seed=1)
    census["people"] = np.random.default_rng(2).integers(1, 1000, ROWS)
    fit = bf.Model(f"{ADDITIVE} + (1|g)", survey, family="bernoulli").sample(seed=0)
    return lambda: fit.poststratify(census, weights="people", within="g").summary()


def poststratify(options, folder):
    ours = measured("bayesfound", poststratifying, repeats=2)
    whole = f"{ours.process / 1e9:.2f} GB in all"
    row(
        "Post-stratifying 100,000 cells into 50 areas",
        cell(ours),
        "",
        whole,
        "1 GB",
        ours.process < 1e9,
    )
