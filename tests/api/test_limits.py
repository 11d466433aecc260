"""What is too large is refused before its memory is taken."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import bayesfound as bf


@pytest.fixture(scope="module")
def large():
    rng, rows = np.random.default_rng(0), 110_000
    table = pd.DataFrame(rng.normal(size=(rows, 3)), columns=list("yxz")).assign(id=range(rows))
    return table.assign(**{name: pd.Categorical(rng.integers(5000, size=rows)) for name in "abc"})


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("C(id)", r"110,000 columns.*\(1\|C\(id\)\)"),
        ("a + b + c", "The model needs 14,997 columns"),
        ("a:b", "The term a:b needs"),
        ("ridge(a, b)", "10,000 columns"),
        ("gp(a, b)", "10,000 columns"),
        ("s(x, k='all')", "smaller k"),
        ("s(x, by=a) + (1|a)", "smaller k"),
        ("te(x, z, k=100)", "smaller k"),
        ("bs(x, df=5000)", "4 GiB"),
        ("poly(x, 1000000)", "greatest degree"),
        ("nn(x, hidden=10000)", "fewer hidden units"),
        ("(a|b)", "more than 30 effects"),
        ("(1|a) + (1|b) + (1|c)", "with its group effects"),
    ],
)
def test_a_model_that_is_too_large(large, terms, message):
    tracemalloc.start()
    try:
        with pytest.raises(bf.BayesfoundError, match=message):
            bf.Model(f"y ~ {terms}", large)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("run", [{"draws": 10**9}, {"draws": 1, "chains": 10**6}])
def test_a_run_that_is_too_large(line, run):
    with pytest.raises(bf.BayesfoundError, match="the limit"):
        bf.Model("y ~ x", line).sample(**run)
