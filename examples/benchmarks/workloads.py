"""The benchmark's simulated tables."""

import numpy as np
import pandas as pd
from scipy import special

import bayesfound as bf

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
    if family == "effect":
        return table.assign(y=effect)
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


def many_smooths(rows, is_binary=False, count=20):
    """Return a formula and a table with this many uniform predictors, half with a wavy effect."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((rows, count))).add_prefix("x")
    signal = sum(np.sin((2 + j) * table[f"x{j}"]) for j in range(0, count, 2)) / 2
    y = signal - signal.mean() + rng.logistic(size=rows)
    return "y ~ " + " + ".join(f"s({x})" for x in table), table.assign(y=y > 0 if is_binary else y)


def catalogue(rows, seed=0, default_k=False):
    """Return a table, and by name a formula and options for each family and each kind of term."""
    rng = np.random.default_rng(seed)
    table = linear(rows, 30, seed).assign(
        a=rng.random(rows), b=rng.random(rows), g=np.arange(rows) % 25, h=rng.integers(8, size=rows)
    )
    intercepts, slopes = rng.normal(0, [0.5, 0.3], (25, 2))[table["g"]].T
    eta = (0.5 + slopes) * table["x0"] + 0.8 * np.sin(6 * table["a"]) + intercepts
    mean, chance = np.exp(1 + 0.7 * eta), special.expit(eta)
    table = table.assign(
        y=eta + rng.normal(0, 0.5, rows),
        wild=eta + 0.5 * rng.standard_t(3, rows),
        fanned=eta + rng.normal(0, np.exp(1.5 * table["b"] - 1)),
        event=rng.random(rows) < chance,
        trials=10,
        hits=rng.binomial(10, chance),
        kind=(np.outer(eta, [0, 1, -0.5]) + rng.gumbel(size=(rows, 3))).argmax(axis=1),
        count=rng.poisson(mean),
        bursts=rng.poisson(mean * rng.gamma(3, 1 / 3, rows)),
        amount=mean * rng.gamma(3, 1 / 3, rows),
        share=rng.beta(10 * chance, 10 * (1 - chance)),
    )
    k = "" if default_k else ", k=10"
    terms = f"x0 + s(a{k}) + (1|g)"
    responses = {
        **{"bernoulli": "event", "binomial": "hits", "categorical": "kind", "poisson": "count"},
        **{"negative_binomial": "bursts", "gamma": "amount", "beta": "share"},
        **{"student_t": "wild", "laplace": "wild"},
    }
    models = {name: (f"{y} ~ {terms}", {"family": name}) for name, y in responses.items()}
    models["binomial"][1]["trials"] = "trials"
    models["quantile 0.9"] = f"wild ~ {terms}", {"family": bf.Quantile(0.9)}
    models["sigma ~ s(b)"] = [f"fanned ~ {terms}", f"sigma ~ s(b{k})"], {}
    for term in ["te(a, b)", "ti(a, b)", "(1 + x0|g)", "(1 + x0||g)", "(1|g/h)", "(1|g) + (1|h)"]:
        models[term] = f"y ~ x0 + {term}", {}
    for term in ["ridge", "lasso", "horseshoe"]:
        models[term] = f"y ~ {term}('x*')", {}
    if default_k:
        models["gaussian"] = f"y ~ {terms}", {}
        models["hinge"] = "event ~ x0 + s(a)", {"family": "hinge"}
        for term in ["s(a)", "s(a, by=C(h)) + C(h)", "rbf(a, b)", "gp(a, b)", "nn(a, b)"]:
            models[term] = f"y ~ x0 + {term}", {}
    return table, models


def other_responses(rows):
    """Return a table, and each further family's formula and options, by name."""
    rng, table = np.random.default_rng(2), additive(rows, "effect", 0, 0)
    e, is_kept = table["y"].to_numpy(), rng.random(rows) > 0.25
    mean, chance = np.exp(0.5 + 0.6 * e), special.expit(e)
    amount, hits = mean * rng.gamma(3, 1 / 3, rows), rng.binomial(10, chance)
    share = rng.beta(1 + 8 * chance, 9 - 8 * chance)
    counts = rng.poisson(amount) * is_kept
    responses = {
        "ordinal": np.digitize(e + rng.logistic(size=rows), [-1, 0, 1]),
        **dict.fromkeys(["zero_inflated_poisson", "hurdle_poisson"], rng.poisson(mean) * is_kept),
        **dict.fromkeys(["zero_inflated_negative_binomial", "hurdle_negative_binomial"], counts),
        **dict.fromkeys(["hurdle_gamma", "hurdle_lognormal", "tweedie"], amount * is_kept),
        **dict.fromkeys(["weibull", "loglogistic", "exponential", "cox"], amount),
        **dict.fromkeys(["gev", "sinh_arcsinh"], e + rng.gumbel(size=rows)),
        "zero_inflated_binomial": hits * is_kept,
        "hurdle_beta": share * is_kept,
        "beta_binomial": rng.binomial(10, share),
    }
    models = {}
    for name in responses:
        is_time = responses[name] is amount
        trials = {"trials": "n"} if name in ("zero_inflated_binomial", "beta_binomial") else {}
        response = f"Surv({name}, event)" if is_time else name
        models[name] = f"{response} ~ b + s(a, k=10)", {"family": name, **trials}
    return table.assign(**responses, n=10, event=is_kept), models


def other_family(rows, family, seed=0):
    """Return the formulas and the table for ordinal, Tweedie, Cox or zero-inflated responses."""
    rng, has_groups = np.random.default_rng([seed, 1]), family.startswith("zero")
    table = additive(rows, "effect", 100 * has_groups, seed)
    e = table["y"]
    if family == "ordinal":
        return [ADDITIVE], table.assign(
            y=1 + np.searchsorted([-2, -0.7, 0.7, 2], 1.5 * e + rng.logistic(size=rows))
        )
    mean = np.exp(0.5 + 0.6 * e)
    if family == "tweedie":  # With φ = 1 and p = 1.5.
        return [ADDITIVE], table.assign(y=rng.gamma(rng.poisson(2 * mean**0.5), mean**0.5 / 2))
    if family == "cox":
        time, end = rng.weibull(1.5, rows) * np.exp(-0.4 * e), rng.exponential(2.2, rows)
        return [ADDITIVE.replace("y ~", "Surv(y, event) ~")], table.assign(
            y=np.minimum(time, end), event=1 * (time < end)
        )
    counts = rng.poisson(mean * rng.gamma(3, 1 / 3, rows)) * (
        rng.random(rows) > special.expit(table["a"] - 1.5)
    )
    return ["y ~ a + b + c + d + (1|g)", "zi ~ a"], table.assign(y=counts)
