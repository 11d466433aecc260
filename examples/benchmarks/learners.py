"""From a table to predictions for new rows, against scikit-learn and statsmodels."""

import numpy as np
from measure import compare, measured, require_agreement
from workloads import additive, linear

import bayesfound as bf

WITHIN = 0.67  # 1.5 times the peer's time.


def against(label, prepare, arguments, peers, tolerance, target=WITHIN, repeats=9):
    """`peers` has a name for each setting of `prepare`'s first argument. Ours is None."""
    ours, found = measured("bayesfound", prepare, None, *arguments, repeats=repeats or 3), []
    for name, setting in peers.items():
        found.append(measured(name, prepare, setting, *arguments, repeats=repeats))
        require_agreement(found[-1], np.abs(found[-1].answer - ours.answer).max(), tolerance)
    compare(label, ours, found, target)


def nearest(jobs, rows, columns):
    table, new = (
        additive(n, seed=n) if columns == 4 else linear(n, columns, n) for n in (rows, 2000)
    )
    if jobs is None:
        return lambda: bf.knn("y ~ .", table, k=10).predict(new)["estimate"].to_numpy()
    from sklearn.neighbors import KNeighborsRegressor

    peer = KNeighborsRegressor(10, n_jobs=jobs)
    return lambda: peer.fit(table.drop(columns="y"), table["y"]).predict(new.drop(columns="y"))


def neighbours(options, folder):
    peers = {"scikit-learn": 1, "scikit-learn, threaded": -1}
    for rows, columns in [(5000, 4), (1_000_000, 4), (20_000, 50)]:
        against(f"10 neighbours, {rows:,} × {columns}", nearest, (rows, columns), peers, 1e-10)


def sparse(precompute, rows, columns, alpha=0.05):
    table, new = linear(rows, columns), linear(1000, columns, 1).drop(columns="y")
    if precompute is None:
        formula = f"y ~ lasso('x*', lam={2 * rows * alpha}, standardize=False)"
        return lambda: (
            bf.Model(formula, table, priors="flat").map().predict(new).estimate.to_numpy()
        )
    from sklearn.linear_model import Lasso

    peer = Lasso(alpha, precompute=precompute, tol=1e-6, max_iter=100_000)
    return lambda: peer.fit(table.drop(columns="y"), table["y"]).predict(new)


def lasso(options, folder):
    peers = {"scikit-learn": False, "scikit-learn, `precompute`": True}
    for rows, columns in [(500, 30), (10_000, 100), (200_000, 50), (200, 1000)]:
        against(f"Lasso, {rows:,} × {columns:,}", sparse, (rows, columns), peers, 0.002, repeats=5)


def margins(by_peer, rows, width, cost):
    table, new = additive(rows, "bernoulli"), additive(1000, seed=1).drop(columns="y")
    if by_peer is None:
        formula = f"y ~ gp(a, b, c, d, width={width}, lam={1 / cost})"
        options = {"family": "hinge", "priors": "flat"}
        return lambda: bf.Model(formula, table, **options).map().predict(new).estimate.to_numpy()
    from sklearn.svm import SVC

    peer = SVC(C=cost, gamma=0.5 / width**2)
    return lambda: peer.fit(table.drop(columns="y"), table["y"]).decision_function(new)


def machine(options, folder):
    for rows, width, cost in [(200, 0.5, 1), (5000, 0.5, 1), (5000, 0.3, 100)]:
        label, arguments = f"SVM, {rows:,} rows, C = {cost}", (rows, width, cost)
        against(label, margins, arguments, {"scikit-learn": True}, 5e-3 * cost**0.5, repeats=5)


def locally_linear(by_peer):
    table = additive(5000)
    if by_peer is None:
        return lambda: bf.local("y ~ c", table).predict()["estimate"].to_numpy()
    from statsmodels.nonparametric.kernel_regression import KernelReg

    return lambda: KernelReg(table["y"], table["c"], "c", "ll", bw="cv_ls").fit()[0]


def local(options, folder):
    label = "Local linear, 5,000 rows, bandwidth chosen"
    against(label, locally_linear, (), {"`KernelReg`": True}, 0.02, 10, repeats=0)
