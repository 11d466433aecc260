"""The row pass's contract: Σ log p, its gradient and XᵀWX, wherever the rows are."""

import dask.dataframe as dd
import numpy as np
import pytest
from scipy import stats

import bayesfound as bf
from bayesfound.base import runtime
from bayesfound.data import file_parts
from bayesfound.inference.gaussian import gaussian_quadratic
from bayesfound.inference.rows.likelihood import Likelihood
from bayesfound.inference.rows.passes import RowPass, WeightedRowPass, observed_weights
from bayesfound.inference.rows.squares import Squares
from bayesfound.model import training

TERMS = "x + s(z, k=4) + (1|h) + ar1(g)"
SOURCES = ["memory", "partly kept", "weighted", "file", "dask"]


def row_pass(source, formula, table, family, folder, monkeypatch):
    data = table
    if source == "partly kept":
        monkeypatch.setattr(training, "KEPT_VALUES", 500)
    elif source == "file":
        monkeypatch.setattr(file_parts, "PART_ROWS", 50)
        table.to_parquet(folder / "rows.parquet")
        data = bf.File(folder / "rows.parquet", stream=True)
    elif source == "dask":
        data = dd.from_pandas(table, npartitions=3)
    model = bf.Model(formula, data, family=family)._model
    if source == "weighted":
        return model, WeightedRowPass(Likelihood(model, model.family))
    is_reduced = source == "sums of squares"
    return model, Squares(gaussian_quadratic(model)) if is_reduced else RowPass(model, model.family)


@pytest.mark.parametrize(
    ("source", "family"),
    [
        *((each, "poisson") for each in SOURCES),
        ("file", "gaussian"),
        ("sums of squares", "gaussian"),
    ],
)
def test_it_sums_over_every_row(responses, source, family, tmp_path, monkeypatch):
    y = responses["count"].to_numpy()
    with runtime.computing(0):
        model, own = row_pass(source, f"count ~ {TERMS}", responses, family, tmp_path, monkeypatch)
        size, parameters = model.latent.size, np.full(len(model.family.free), 0.5)
        latent = np.random.default_rng(0).normal(0, 0.2, size)
        totals = own.expand(latent, parameters, observed_weights)
    columns = model.matrix.columns(model.rows.whole)
    design, eta = columns.times(np.eye(size))[0], columns.predictors(latent)[0]

    if family == "poisson":
        value, weights = stats.poisson.logpmf(y, np.exp(eta)).sum(), np.exp(eta)
        scores = y - weights
    else:
        value, weights = stats.norm.logpdf(y, eta, np.exp(0.5)).sum(), np.exp(-1 + 0 * eta)
        value += (source == "sums of squares") * len(y) * np.log(2 * np.pi) / 2
        scores = weights * (y - eta)
    assert totals.value == pytest.approx(value)
    np.testing.assert_allclose(totals.gradient, scores @ design)
    expected = design.T * weights @ design
    np.testing.assert_allclose(totals.gram.times(np.eye(size)), expected, atol=1e-10)
