"""Point estimates, against mgcv, lme4 and statsmodels."""

import numpy as np
from measure import cell, compare, measured, require_agreement, row, run_r
from workloads import ADDITIVE, GROUPED, additive, linear

import bayesfound as bf

CHECKED_ROWS = 200


def fitting(rows, family, groups, method="map"):
    formula, table = GROUPED if groups else ADDITIVE, additive(rows, family, groups)

    def work():
        if method == "sample":
            return bf.Model(formula, table, family=family).sample(seed=0, progress=False).problems
        bf.Model(formula, table, family=family, priors="flat").map(progress=False)
        return None

    return work


def gap(peer, fitted):
    """Return the greatest difference between fitted values, in standard errors."""
    return (np.abs(peer.answer - fitted["estimate"]) / fitted["sd"]).max()


def reml(options, folder):
    for label, rows, family, groups, target in [
        ("additive, 5,000 rows", 5000, "gaussian", 0, 1),
        ("additive, 1,000,000 rows", 1_000_000, "gaussian", 0, 4),
        ("binary, 100,000 rows", 100_000, "bernoulli", 0, 2),
        ("counts, 2,000 rows, 100 groups", 2000, "poisson", 100, 2),
    ]:
        formula, table = GROUPED if groups else ADDITIVE, additive(rows, family, groups)
        fit = bf.Model(formula, table, family=family, priors="flat").map()
        fitted = fit.predict(table.head(CHECKED_ROWS))
        ours = measured("bayesfound", fitting, rows, family, groups, repeats=9)
        peers = run_r("map", table, formula, folder, family)
        for peer in peers:
            # Only gam fits the same model: bam rounds the predictors, which moves the knots.
            require_agreement(peer, gap(peer, fitted), 0.1 if peer.name.startswith("gam") else 4)
        compare(f"REML, {label}", ours, peers, target)
        if groups:
            compare("The same, against the exact fit alone", ours, peers[1:], target)


def groups(options, folder):
    """lme4 has no penalised splines, so both sides get the same knots with no penalty."""
    table, formula = additive(1_000_000, groups=30_000), GROUPED.replace("k=10", "k=10, lam=0")
    model = bf.Model(formula, table, priors="flat")
    columns = model.design().iloc[:, 1:].set_axis(range(36), axis=1).add_prefix("x")
    peer_formula = f"y ~ {' + '.join(columns)} + (1|g)"
    columns.assign(y=table.y, g=table.g).to_numpy().T.tofile(folder / "columns.bin")
    (peer,) = run_r("lmer", columns.head(1).assign(y=0, g=0), peer_formula, folder)
    require_agreement(peer, gap(peer, model.map().predict(table.head(CHECKED_ROWS))), 0.01)
    ours = measured("bayesfound", fitting, 1_000_000, "gaussian", 30_000, repeats=3)
    compare("REML, 1,000,000 rows, 30,000 groups", ours, [peer], 2)

    ours = measured("bayesfound", fitting, 1_000_000, "gaussian", 30_000, "sample", repeats=1)
    is_met = ours.process < 4e9 and not ours.answer
    row("Its posterior", cell(ours), "", f"{ours.process / 1e9:.1f} GB in all", "4 GB", is_met)


def ordinary(by_peer):
    import statsmodels.api as sm

    table = linear(1_000_000, 50)
    if by_peer:
        return lambda: sm.OLS(table["y"], sm.add_constant(table.drop(columns="y"))).fit().params
    return lambda: bf.Model("y ~ .", table, priors="flat").map().coef


def least_squares(options, folder):
    ours, peer = (measured("statsmodels", ordinary, x, repeats=3) for x in (False, True))
    require_agreement(peer, np.abs(ours.answer.to_numpy() - peer.answer.to_numpy()).max(), 1e-10)
    compare("Least squares, 1,000,000 × 50", ours, [peer], 3)
