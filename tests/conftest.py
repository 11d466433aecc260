import json
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest

matplotlib.use("Agg")
jax.config.update("jax_numpy_rank_promotion", "raise")

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"


@pytest.fixture
def reference():
    """Load (answers, path of the data) from the outside reference folder, if it is there."""

    def load(index, name):
        path = REFERENCE / index
        if not path.exists():
            pytest.skip("The outside reference data is absent.")
        return json.loads(path.read_text())[name], path.with_name(f"{name}.csv")

    return load


@pytest.fixture
def line():
    """Least squares gives 1.04 + 1.98x."""
    return pd.DataFrame({"x": np.arange(5), "y": [1.1, 2.9, 5.0, 7.1, 8.9]})


@pytest.fixture
def wave():
    i = np.arange(40)
    return pd.DataFrame({"x": i / 39, "y": np.sin(6 * i / 39) + 0.1 * (-1.0) ** i})


@pytest.fixture(scope="session")
def mixed():
    """A table with a column of each sort. Tests must not change it."""
    rng, n = np.random.default_rng(7), 120
    table = pd.DataFrame(
        {
            "x": rng.uniform(0.5, 3, n),
            "z": rng.uniform(0, 1, n),
            "a": rng.normal(5, 2, n),
            "b": rng.normal(0, 0.1, n),
            "f": rng.choice(["u", "v", "w"], n),
            "g": rng.choice(["no", "yes"], n),
            "flag": rng.random(n) < 0.4,
            "count": rng.integers(1, 4, n),
            "w": rng.uniform(0.5, 2, n),
        }
    )
    signal = 10 + table.x + np.sin(2 * np.pi * table.z) + (table.f == "v") + 0.2 * table.a
    return table.assign(y=signal + rng.normal(0, 0.4, n))


@pytest.fixture(scope="session")
def responses():
    """A response of each sort, from groups, slopes and a curve. Tests must not change it."""
    rng, n = np.random.default_rng(0), 120
    table = pd.DataFrame(rng.normal(size=(n, 6))).add_prefix("v")
    table = table.assign(
        x=rng.normal(size=n),
        z=rng.random(n),
        u=rng.random(n),
        f=rng.choice(list("abc"), n),
        g=np.arange(n) % 10,
        h=rng.choice(list("klmn"), n),
        trials=rng.integers(1, 12, n),
        w=rng.uniform(0.5, 2, n),
    )
    intercepts, slopes = rng.normal(0, [0.5, 0.3], (10, 2))[table.g].T
    eta = intercepts + (0.5 + slopes) * table.x + 0.8 * np.sin(6 * table.z) + 0.5 * table.v0
    mean, chance = np.exp(1 + 0.7 * eta), 1 / (1 + np.exp(-eta))
    utilities = np.outer(eta, [0, 1, -0.5]) + rng.gumbel(size=(n, 3))
    return table.assign(
        y=eta + rng.normal(0, 0.5, n),
        wild=eta + 0.5 * rng.standard_t(3, n),
        fanned=eta + rng.normal(0, np.exp(1.5 * table.z - 1)),
        event=(rng.random(n) < chance).astype(int),
        hits=rng.binomial(table.trials, chance),
        count=rng.poisson(mean),
        bursts=rng.poisson(mean * rng.gamma(3, 1 / 3, n)),
        amount=mean * rng.gamma(3, 1 / 3, n),
        share=rng.beta(10 * chance, 10 * (1 - chance)),
        kind=np.array(list("pqr"))[utilities.argmax(axis=1)],
    )
