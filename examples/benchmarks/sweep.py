"""Time every term, family and method at several sizes, to find the slowest.

    python examples/benchmarks/sweep.py [--rows N ...] [--limit SECONDS] [PATTERN ...]

Each case runs in a new process. A step shows its seconds, and after a slash those of a second call.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

from measure import peak_bytes, timed
from workloads import catalogue, linear, many_smooths, other_responses

import bayesfound as bf

REPEATED_BELOW = 5.0  # Seconds. Compiling is a small part of a longer call.
METHODS = {
    "print": lambda fit: repr(fit),
    "predict 1,000": lambda fit, new: fit.predict(new),
    "observations": lambda fit, new: fit.predict(new, kind="observation"),
    "log_density": lambda fit, new: fit.log_density(new),
    "decide": lambda fit, new: fit.decide(new, loss="absolute"),
    "effect": lambda fit: fit.effect("a"),
    "check": lambda fit: fit.check(),
    "plot": lambda fit: fit.plot(),
    "report": lambda fit: fit.report("fit.html"),
    "save and load": lambda fit: (fit.save("fit.nc"), bf.load("fit.nc")),
    "to_arviz": lambda fit: fit.to_arviz(),
    "loo": lambda fit: fit.loo(),
}


def step(name, work, repeat=True):
    try:
        seconds, result = timed(work)
    except bf.BayesfoundError:
        print(f"  {name} refused", end="", flush=True)
        return None
    again = f"/{timed(work)[0]:.2f}" if repeat and seconds < REPEATED_BELOW else ""
    print(f"  {name} {seconds:.2f}{again}", end="", flush=True)
    return result


def fits(formula, table, **options):
    step("map", lambda: bf.Model(formula, table, **options).map())
    step("sample", lambda: bf.Model(formula, table, **options).sample(seed=0))


def of_catalogue(name, rows):
    table, models = catalogue(rows, default_k=True)
    formula, options = models[name]
    fits(formula, table, **options)


def of_other_response(name, rows):
    table, models = other_responses(rows)
    formula, options = models[name]
    fits(formula, table, **options)


def methods(name, kind, rows):
    table, models = catalogue(rows, default_k=True)
    formula, options = models[name]
    fit = getattr(bf.Model(formula, table, **options), kind)()
    for label, call in METHODS.items():
        given = [table.head(1000)] * (call.__code__.co_argcount - 1)
        step(label, partial(call, fit, *given), repeat=False)


def smoothers(rows):
    table = catalogue(rows)[0]
    step("knn", lambda: bf.knn("y ~ a + x0", table).predict(table.head(1000)))
    step("local", lambda: bf.local("y ~ a", table).predict(table.head(1000)))


def estimators(rows):
    from bayesfound.sklearn import BayesClassifier, BayesRegressor

    table = catalogue(rows)[0]
    x = table[["a", "b", "x0", "x1"]]
    step("regressor", lambda: BayesRegressor().fit(x, table.y).predict(x))
    step("classifier", lambda: BayesClassifier().fit(x, table.event).predict_proba(x))


def commands(rows):
    catalogue(rows)[0][["y", "a", "x0", "g"]].to_csv("rows.csv", index=False)

    def run(*arguments):
        command = [sys.executable, "-m", "bayesfound", *arguments]
        return partial(subprocess.run, command, check=True, capture_output=True)

    step("fit --map", run("fit", "rows.csv", "y ~ x0 + s(a) + (1|g)", "--map", "--save", "map.nc"))
    step("predict", run("predict", "map.nc", "rows.csv", "--out", "out.csv"))
    step("fit", run("fit", "rows.csv", "y ~ x0 + s(a) + (1|g)", "--save", "fit.nc"))
    step("predict", run("predict", "fit.nc", "rows.csv", "--out", "out.csv"))
    step("compare --map", run("compare", "rows.csv", "y ~ a", "y ~ s(a)", "--map"))


def wide(formula, rows, **options):
    table = linear(rows, 1000)
    fits(formula, table.assign(y=table.y > 0) if options else table, **options)


CASES = {
    **{name: partial(of_catalogue, name) for name in catalogue(10, default_k=True)[1]},
    **{f"family {name}": partial(of_other_response, name) for name in other_responses(10)[1]},
    "20 smooths": lambda rows: fits(*many_smooths(rows)),
    "20 smooths, binary": lambda rows: fits(*many_smooths(rows, True), family="bernoulli"),
    "1,000 columns": partial(wide, "y ~ ."),
    "1,000 columns, ridge": partial(wide, "y ~ ridge('x*')"),
    "1,000 columns, lasso": partial(wide, "y ~ lasso('x*')"),
    "1,000 columns, binary ridge": partial(wide, "y ~ ridge('x*')", family="bernoulli"),
    **{
        f"methods of {kind}, {name}": partial(methods, name, kind)
        for name in ("gaussian", "poisson")
        for kind in ("map", "sample")
    },
    **{each.__name__: each for each in (smoothers, estimators, commands)},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=[""], metavar="PATTERN")
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 10_000, 1_000_000])
    parser.add_argument("--limit", type=float, default=120, help="seconds for each case (120)")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        warnings.simplefilter("ignore")
        CASES[options.here](options.rows[0])
        sys.exit(print(f"  peak {peak_bytes() / 2**30:.1f} GiB", end=""))
    chosen = [name for name in CASES if any(re.search(each, name) for each in options.patterns)]
    for rows in options.rows:
        print(f"\n{rows:,} rows")
        for name in chosen:
            print(f"{name:<30}", end="", flush=True)
            command = [
                sys.executable,
                Path(__file__).resolve(),
                "--here",
                name,
                "--rows",
                str(rows),
            ]
            with tempfile.TemporaryDirectory() as folder:
                try:
                    done = subprocess.run(
                        command, cwd=folder, timeout=options.limit, stderr=subprocess.PIPE
                    )
                    print(f"  FAILED {done.stderr.decode()[-300:]}" if done.returncode else "")
                except subprocess.TimeoutExpired:
                    print(f"  stopped at {options.limit:g} s")
