"""The component contract: whatever is in the registry predicts, plots, saves and has a program."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer import Predictive

import bayesfound as bf
from bayesfound.formula.parser import GROUP
from bayesfound.terms import TERMS

EXAMPLES = {
    "linear": "z:f",
    GROUP: "(1 + z|g)",
    "s": "s(z, k=5)",
    "te": "te(z, u, k=3)",
    "ti": "ti(z, u, k=3)",
    "ridge": "ridge(z, u)",
    "lasso": "lasso(z, u)",
    "horseshoe": "horseshoe(z, u)",
    "rbf": "rbf(z, k=4, width=0.3)",
    "gp": "gp(z, k=5, width=0.3)",
    "nn": "nn(z, hidden=2, lam=1)",
    "ar1": "ar1(trials, by=h)",
}


def test_every_component_has_an_example():
    assert EXAMPLES.keys() == {"linear", *TERMS}


@pytest.fixture(scope="module", params=EXAMPLES)
def fitted(request, responses):
    """Draws from the prior need no engine, and pass through all that a component gives."""
    model = bf.Model(f"y ~ x + {EXAMPLES[request.param]}", responses)
    return model, model.sample_prior(20, 1, seed=0), responses


def test_the_program_predicts_as_the_fit_does(fitted):
    model, fit, table = fitted
    with jax.enable_x64(True):
        sites = Predictive(model.program, fit.samples())(jax.random.key(0), table.head(9))

    np.testing.assert_allclose(sites["mean"], fit.predict_draws(table.head(9))[0], atol=1e-6)


def test_a_row_is_predicted_alike_among_any_others(fitted):
    _, fit, table = fitted

    np.testing.assert_allclose(fit.predict(table.iloc[[7, 3]]), fit.predict().iloc[[7, 3]], 1e-6)


def test_without_it_the_rest_is_linear(fitted):
    fit = fitted[1]
    new = pd.DataFrame({"x": [0.0, 1.0, 2.0]})
    rest = fit.predict_draws(new, exclude=fit.edf.index[2:3].str.replace(r"\[.*", "", regex=True))

    np.testing.assert_allclose(np.diff(rest, 2), 0, atol=1e-9)


def test_it_is_saved_whole(fitted, tmp_path):
    _, fit, table = fitted
    new = table.head(5).assign(z=0.5, trials=20, g=99)
    fit.save(tmp_path / "fit.nc")

    pd.testing.assert_frame_equal(bf.load(tmp_path / "fit.nc").predict(new), fit.predict(new))


def test_it_has_a_panel(fitted):
    assert len(fitted[1].plot().axes) >= 2
