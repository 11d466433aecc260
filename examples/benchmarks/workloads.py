"""The benchmark's simulated tables."""

import numpy as np
import pandas as pd

ADDITIVE = "y ~ s(a, k=10) + s(b, k=10) + s(c, k=10) + s(d, k=10)"


def additive(rows, seed=0):
    """Gu and Wahba's test function with noise of sd 2. Column d has no effect."""
    rng = np.random.default_rng(seed)
    a, b, c, d = rng.random((4, rows))
    bumps = 0.2 * c**11 * (10 * (1 - c)) ** 6 + 10 * (10 * c) ** 3 * (1 - c) ** 10
    truth = 2 * np.sin(np.pi * a) + np.exp(2 * b) + bumps
    return pd.DataFrame({"y": truth + rng.normal(0, 2, rows), "a": a, "b": b, "c": c, "d": d})


def linear(rows, columns, seed=0):
    """Predictors with correlation 0.5 between each pair, and noise of sd 1."""
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))) / np.sqrt(2)
    table = pd.DataFrame(x, columns=[f"x{j}" for j in range(columns)])
    return table.assign(y=x @ rng.normal(0, 0.3, columns) + rng.normal(size=rows))
