import formulaic
import numpy as np
import pytest
from helpers import flat

import bayesfound as bf


@pytest.mark.parametrize(
    "terms",
    [
        "f * g + x",
        "0 + f + g + x:f",
        "f:g",
        "x:z + a + f/x",
        "(x + z + g)**2 - x:z",
        "log(x) + I(x**2) + np.sqrt(z) + {a + x * b}",
        "poly(x, 3):g + poly(z, 2, raw=True)",
        "scale(x) + center(z) + flag + C(count)",
        "C(f, contr.sum) + C(g, contr.treatment('yes')) + C(count, contr.poly) + C(flag)",
        "C(f, levels=['w', 'u', 'v']) + bs(x, df=5) - 1",
    ],
)
def test_columns_are_formulaics(mixed, terms):
    theirs = formulaic.model_matrix(terms, mixed)
    model = bf.Model(f"y ~ {terms}", mixed)

    assert list(model.design().columns) == list(theirs.columns) == list(model.map().coef.index)
    np.testing.assert_allclose(model.design(), theirs.astype(float), atol=1e-12)
    np.testing.assert_allclose(
        model.design(mixed.head(1)), theirs.head(1).astype(float), atol=1e-12
    )


@pytest.mark.parametrize(
    "name", ["class", "w.kg", "C", "s", "größe", "lambda", "pi", "`a b`", "`a~(b)|c`", "_0_"]
)
def test_awkward_names(line, name):
    data = line.rename(columns={"x": name.strip("`")}).assign(a_b=np.arange(5) ** 2)

    assert flat(f"y ~ {name}", data).coef[name.strip("`")] == pytest.approx(1.98)
    fit = flat(f"y ~ center({name})", data)
    assert fit.predict({name.strip("`"): [10]}).estimate[0] == pytest.approx(20.84)


def test_dot_and_patterns_take_the_unused_columns(mixed):
    data = mixed[["y", "x", "w", "f"]].assign(p1=mixed.a, p2=mixed.b, p3=mixed.z, note=None)

    fit = flat('log(y) ~ . - note - f + ridge("p*") + p3', data, var_weights="w")

    assert list(fit.coef.index) == ["Intercept", "x", "p3", "p1", "p2"]
    assert list(fit.edf.index) == ["Intercept", "x", "p3", "ridge('p*')"]


def test_comparisons_give_indicators(mixed):
    design = bf.Model("y ~ I(f == 'v') + I((x > 1) & (z < 0.5)) + I(f != g):a", mixed).design()

    expected = [mixed.f == "v", (mixed.x > 1) & (mixed.z < 0.5), mixed.a]
    np.testing.assert_allclose(design.iloc[:, 1:].T, expected)


def test_default_knots(mixed):
    def knots(formula):
        return [
            len(term.knots) for term in bf.Model(formula, mixed)._model.predictors[0].design.terms
        ]

    assert knots("y ~ s(x) + s(count)") == [40, 3]
    assert knots("y ~ s(x) + s(z) + s(a) + s(b) + s(w) + s(count)") == [20] * 5 + [3]


@pytest.mark.parametrize(
    "term",
    [
        "__import__('os').mkdir('{path}')",
        "open('{path}', 'w')",
        "I(open('{path}', 'w'))",
        "s(x, k=open('{path}', 'w'))",
        "np.save('{path}', x)",
        "I(x.tofile('{path}'))",
        "I([open('{path}', 'w') for i in x])",
        "I((lambda: open('{path}', 'w'))())",
        "I(f\"{{open('{path}', 'w')}}\")",
        "I(x[0])",
        "log10(x, x)",
    ],
)
def test_a_formula_runs_no_code(line, tmp_path, term):
    with pytest.raises(bf.BayesfoundError):
        bf.Model("y ~ " + term.format(path=tmp_path / "made"), line)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y = x", "response ~ terms"),
        ("y + z ~ x", "left side"),
        ("y ~ x +", "Cannot read"),
        ("y ~ x z", "backticks"),
        ("y ~ log(x", "brackets"),
        ("y ~ y", "both sides"),
        ("y ~ 0", "no terms"),
        ("y ~ 2 * x", r"I\(\)"),
        ("y ~ x^2", r"I\(x\*\*2\)"),
        ("y ~ lgo(x)", "not a known function"),
        ("y ~ sqr(x)", "Did you mean 'sqrt'"),
        ("y ~ (x + z)^a", "whole number must follow"),
        ("y ~ I(x > 1 & x < 2)", "Bracket each"),
        ("y ~ ridge(a + b)", "with commas"),
        ("y ~ x - offset(z)", "would remove"),
        ("y ~ log(b)", "undefined in rows"),
        ("y ~ log(f)", "f must hold numbers"),
        ("y ~ poly(count, 3)", "4 distinct values"),
        ("y ~ x + 1|g", "brackets around each group term"),
        ("y ~ (s(x)|g)", "by=g"),
        ("y ~ (1|g|f)", "one bar"),
        ("y ~ (0|g)", "needs an effect"),
        ("y ~ (1|g):x", "interaction"),
        ("y ~ (1|g) + (1 + x|g)", "two terms named"),
        ("y ~ (1|I(x > 0))", "at least two groups"),
        ("y ~ te(x, x)", "different columns"),
        ("y ~ te(x, z, k=(4, 4, 4))", "one entry for each"),
        ("y ~ te(x, z, period=(0, 1))", "one entry for each"),
        ("y ~ horseshoe(a, b, lam=1)", "no option 'lam'"),
        ("y ~ horseshoe(a, b, expected=2)", "between 0 and the 2 columns"),
        ("y ~ s(x):f", "by=column"),
        ("y ~ s(x, z)", "one column"),
        ("y ~ s(flag)", "3 distinct values"),
        ("y ~ s(count, k=10)", "Lower k"),
        ("y ~ s(x, k=2)", "at least 3"),
        ("y ~ s(x, k=knots)", "no column 'knots'"),
        ("y ~ s(x, bs='cr')", "no option 'bs'"),
        ("y ~ s(x, lam=-1)", "lam must be"),
        ("y ~ s(x, period=12)", "period must be"),
        ("y ~ s(x, k=5) + s(x, k=6)", "two terms"),
        ("y ~ log(s(x))", "own term"),
        ("y ~ ridge('q*')", "matches no unused column"),
        ("y ~ a + ridge(a, b)", "Two parameters"),
        ("y ~ C(f, contr.treatment('q'))", "do not suit"),
        ("y ~ " + "(" * 60 + "x" + ")" * 60, "nests brackets"),
        ("y ~ I(" + "x+" * 3000 + "x)", "too long"),
        ("y ~ " + "*".join(f"I(x+{i})" for i in range(30)), "expands to more than"),
        ("y ~ " + "x + " * 30_000 + "x", "characters"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named(mixed, formula, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        bf.Model(formula, mixed)


def test_rs_spellings_mean_the_same(mixed):
    ours = bf.Model("y ~ C(count) + where(x > 1, a, 0) + minimum(z, 0.5)", mixed).design()
    theirs = bf.Model("y ~ factor(count) + ifelse(x > 1, a, 0) + pmin(z, 0.5)", mixed).design()

    np.testing.assert_array_equal(theirs, ours)
    assert theirs.columns[1] == "factor(count)[T.2]"
