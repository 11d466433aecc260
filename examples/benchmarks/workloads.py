"""The benchmark's simulated tables."""

import numpy as np
import pandas as pd
from scipy import special

ADDITIVE = "y ~ s(a, k=10) + s(b, k=10) + s(c, k=10) + s(d, k=10)"
GROUPED = f"{ADDITIVE} + (1|g)"


def additive(rows, family="gaussian", groups=0, seed=0):
    """Gu and Wahba's test function, where column d has no effect. Groups have effects of sd 0.5."""
    rng = np.random.default_rng(seed)
    a, b, c, d = rng.random((4, rows))
    bumps = 0.2 * c**11 * (10 * (1 - c)) ** 6 + 10 * (10 * c) ** 3 * (1 - c) ** 10
    truth = 2 * np.sin(np.pi * a) + np.exp(2 * b) + bumps
    table, effect = pd.DataFrame({"a": a, "b": b, "c": c, "d": d}), (truth - 7.8) / 3.3
    if groups:
        table["g"] = np.arange(rows) % groups
        effect += rng.normal(0, 0.5, groups)[table["g"]]
    if family == "bernoulli":
        return table.assign(y=(rng.random(rows) < special.expit(1.5 * effect)).astype(int))
    if family == "poisson":
        return table.assign(y=rng.poisson(np.exp(0.5 + 0.6 * effect)))
    return table.assign(y=7.8 + 3.3 * effect + rng.normal(0, 2, rows))


def linear(rows, columns, seed=0):
    """Predictors with correlation 0.5 between each pair, and noise of sd 1."""
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))) / np.sqrt(2)
    table = pd.DataFrame(x, columns=[f"x{j}" for j in range(columns)])
    return table.assign(y=x @ rng.normal(0, 0.3, columns) + rng.normal(size=rows))
