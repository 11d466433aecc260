"""Results do not depend on how the same data happens to be written down."""

from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import long_except

import bayesfound as bf
from bayesfound.model import design
from bayesfound.results.prediction import rows

# Each is fitted under the default priors, which have the most ways to go wrong.
MODELS = {
    "linear": ("y ~ f * x + poly(u, 2) + h", {"var_weights": "w"}),
    "smooths": ("y ~ f + s(z, by=f, k=6) + s(x, k=6)", {}),
    "tensor": ("y ~ te(x, z, k=4)", {}),
    "groups": ("y ~ x + (1 + x|g) + (1|h)", {}),
    "ridge": ("y ~ ridge(x, z, f, v0)", {}),
    "lasso": ("y ~ lasso(x, z, f, v0, v1)", {}),
    "rbf": ("y ~ rbf(x, z, k=8)", {}),
    "gp": ("y ~ x + gp(z)", {}),
    "sigma": (["fanned ~ f * x", "sigma ~ f * z"], {}),
    "log link": ("amount ~ f * x", {"link": "log"}),
    "student_t": ("wild ~ x + s(z, k=6)", {"family": "student_t"}),
    "quantile": ("wild ~ f + x + s(z, k=6)", {"family": bf.Quantile(0.7)}),
    "bernoulli": ("event ~ f * x + h + s(z, k=6)", {"family": "bernoulli"}),
    "cells": ("hits ~ f * h", {"family": "binomial", "trials": "trials"}),
    "cell means": ("count ~ 0 + f + h + x", {"family": "poisson"}),
    "nested": ("count ~ f / h + x + offset(log(w))", {"family": "poisson"}),
    "counts": ("bursts ~ f + s(x, k=6) + (1|g)", {"family": "negative_binomial"}),
    "gamma": ("amount ~ f * x", {"family": "gamma"}),
    "beta": ("share ~ x * z + f", {"family": "beta"}),
    "classes": ("kind ~ x + f", {"family": "categorical"}),
}
SMOOTHERS = {
    "neighbours": lambda table: bf.knn("y ~ x + z + f", table, metric="mahalanobis"),
    "local": lambda table: bf.local("y ~ x", table),
}
SAMPLED = ["smooths", "groups", "bernoulli"]
AMOUNTS = ["y", "wild", "fanned", "amount"]


def model_of(name, table):
    formula, options = MODELS[name]
    return bf.Model(formula, table, **options)


def fit_of(name, table):
    return SMOOTHERS[name](table) if name in SMOOTHERS else model_of(name, table).map()


def reordered(table, rng):
    return table.sample(frac=1, random_state=rng), 1, 0


def in_other_units(table, rng):
    scaled = {name: table[name] * 10 ** rng.uniform(-6, 6) for name in ["x", "z", "u", "v0", "w"]}
    unit = 10 ** rng.uniform(-6, 6)
    return table.assign(**scaled, **(unit * table[AMOUNTS])), unit, 0


def shifted(table, rng):
    moved = {name: table[name] + rng.uniform(-3000, 3000) for name in ["x", "z", "u", "v0"]}
    level = rng.uniform(-1e4, 1e4)
    return table.assign(**moved, **(level + table[AMOUNTS[:3]])), 1, level


def renamed(table, rng):
    """The new names sort the other way round, so each factor has another baseline."""
    names = {}
    for name in ["f", "g", "h"]:
        levels = np.unique(table[name])
        labels = np.sort(rng.choice(1000, len(levels), replace=False))[::-1]
        names[name] = table[name].map(dict(zip(levels, map("é {:03}".format, labels), strict=True)))
    return table.assign(**names), 1, 0


CHANGES = [reordered, in_other_units, shifted, renamed]


def in_first_units(prediction, name, unit, level):
    response = "y" if name in SMOOTHERS else np.ravel(MODELS[name][0])[0].split()[0]
    if response not in AMOUNTS:
        return prediction.sort_index()
    origin = (response != "amount") * level * (prediction.columns != "sd")
    return ((prediction - origin) / unit).sort_index()


@pytest.fixture(scope="module")
def first_fit(responses):
    return cache(lambda name: fit_of(name, responses))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", [*MODELS, *SMOOTHERS])
def test_the_mode_is_unchanged(responses, first_fit, name, change):
    table, unit, level = change(responses, np.random.default_rng(len(name)))
    expected, fit = first_fit(name).predict(), fit_of(name, table)
    found = in_first_units(fit.predict(), name, unit, level)

    # The intervals of several classes are simulated.
    columns = ["estimate"] if name == "classes" else expected.columns
    np.testing.assert_allclose(found[columns], expected[columns], rtol=2e-4, atol=2e-4)
    assert fit.edf.sum() == pytest.approx(first_fit(name).edf.sum(), abs=2e-3)


@pytest.mark.parametrize("change", CHANGES)
def test_the_rows_that_estimate_the_noise_are_unchanged(responses, change):
    rng = np.random.default_rng(0)
    many = responses.sample(1500, replace=True, ignore_index=True, random_state=rng)
    many = many.assign(x=rng.normal(size=1500), y=rng.normal(size=1500))
    table, unit, _ = change(many, rng)

    found, expected = (bf.knn("y ~ x", each, k=5).sigma for each in (table, many))
    assert found / unit == pytest.approx(expected)


@pytest.mark.parametrize("terms", ["f * year", "0 + f + year"])
def test_the_default_prior_lets_trends_over_years_through(terms):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"f": rng.choice(["a", "b"], 2000), "year": rng.uniform(2000, 2020, 2000)})
    trend = 0.1 * (data.year - 2010) * (1 + (data.f == "b") * ("*" in terms))
    data["y"] = rng.poisson(np.exp(trend))

    default, flat = (
        bf.Model(f"y ~ {terms}", data, family="poisson", priors=priors).map().summary()
        for priors in (None, "flat")
    )
    assert (abs(default.estimate - flat.estimate) < 0.1 * flat.sd).all()


@pytest.mark.parametrize("name", long_except(["groups"], SAMPLED))
def test_the_posterior_is_unchanged(responses, name):
    table, unit, rng = responses, 1, np.random.default_rng(0)
    table, _, level = shifted(renamed(reordered(table, rng)[0], rng)[0], rng)
    table, unit, _ = in_other_units(table, rng)

    expected = model_of(name, responses).sample(seed=0).predict()
    found = model_of(name, table).sample(seed=1).predict()
    found = in_first_units(found, name, unit, unit * level)

    assert (abs(found.estimate - expected.estimate) < 0.15 * expected.sd).all()
    np.testing.assert_allclose(found.sd, expected.sd, rtol=0.1)


LIBRARIES = {
    "polars": pl.from_pandas,
    "lazy polars": lambda d: pl.from_pandas(d).lazy(),
    "polars categories": lambda d: pl.from_pandas(d).with_columns(pl.col("f").cast(pl.Categorical)),
    "arrow": pa.Table.from_pandas,
    "dict": lambda d: {name: d[name].to_numpy() for name in d},
    "lists": lambda d: d.to_dict("list"),
    "unaligned series": lambda d: {**dict(d.items()), "y": d.y.set_axis(d.index + 7)},
    "nullable": lambda d: d.convert_dtypes(),
    "arrow-backed": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda d: d.astype(object),
    "unused category": lambda d: d.assign(f=pd.Categorical(d.f, ["u", "unused", "v", "w"])),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_table_library_gives_the_same_draws(mixed, library):
    data = mixed.assign(x=mixed.x.mask(mixed.index == 3), f=mixed.f.mask(mixed.index == 5))
    tables, fits = [data, LIBRARIES[library](data)], []
    for table in tables:
        with pytest.warns(bf.BayesfoundWarning, match="2 rows"):
            model = bf.Model("y ~ x + flag + C(count) + s(z, k=6) + (1|f)", table)
        fits.append(model.sample(seed=0))

    pd.testing.assert_frame_equal(fits[1].summary(), fits[0].summary())
    np.testing.assert_allclose(*(fits[0].predict(table) for table in tables))


@pytest.mark.parametrize("size", [7, 50])
@pytest.mark.parametrize("name", ["linear", "groups", "lasso", "sigma", "counts", "classes"])
def test_the_block_size_does_not_matter(responses, first_fit, name, size, monkeypatch):
    expected = first_fit(name).predict()
    monkeypatch.setattr(design.Design, "block_rows", size)
    monkeypatch.setattr(rows, "_BLOCK_VALUES", size)

    np.testing.assert_allclose(fit_of(name, responses).predict(), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("kind", ["mean", "observation"])
@pytest.mark.parametrize("name", [*MODELS, *SMOOTHERS, "posterior", "average"])
def test_a_prediction_ignores_the_other_rows(responses, first_fit, name, kind):
    if name in ("posterior", "average"):
        fit = model_of("counts", responses).sample(seed=0)
        fit = fit if name == "posterior" else bf.average({0: fit, 1: first_fit("counts")}, "equal")
    else:
        fit = first_fit(name)
    new = responses.head(40).assign(g=np.arange(40) % 13, x=responses.x.mask(responses.index == 1))
    together = fit.predict(new, kind=kind)

    for picks in ([11], [12, 1, 3], np.random.default_rng(0).integers(40, size=25)):
        alone = fit.predict(new.iloc[picks], kind=kind)
        pd.testing.assert_frame_equal(alone, together.iloc[picks], rtol=1e-9)
