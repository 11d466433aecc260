"""The ``bayesfound`` command."""

import argparse
import json
import math
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import pandas as pd

import bayesfound as bf
from bayesfound.families import FAMILIES


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"bayesfound: error: {message}. See '{self.prog} --help'.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="bayesfound", description="Bayesian regression and smoothing.")
    parser.add_argument("--version", action="version", version=f"bayesfound {bf.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    fit = commands.add_parser(
        "fit",
        help="fit a formula to a file and print the summary",
        description="Draw from a model's posterior and print the summary.",
        epilog='example: bayesfound fit heights.csv "log(height) ~ sex + s(age, by=sex)"',
    )
    add = fit.add_argument
    add("data", metavar="DATA", help="a CSV, TSV, Parquet or xlsx file")
    add("formula", nargs="+", metavar="FORMULA", help='such as "y ~ x + s(z) + (1|g)", in quotes')
    add("--family", default="gaussian", metavar="F", help=f"one of {', '.join(FAMILIES)}")
    add("--quantile", type=float, metavar="Q", help="model this quantile, in place of a family")
    add("--link", metavar="L", help="a link other than the family's usual one")
    add("--trials", metavar="COLUMN", help="each row's number of trials, for the binomial family")
    add("--event", metavar="LABEL", help="the outcome whose probability is modelled")
    add("--map", action="store_true", help="find the mode instead of sampling")
    add("--priors", choices=["flat"], help="flat priors; with --map, least squares or REML")
    add("--seed", type=int, metavar="N", help="make the draws repeatable")
    add("--draws", type=int, default=1000, metavar="N", help="draws in each of 4 chains (1000)")
    add("--freq-weights", metavar="COLUMN", help="how many observations each row stands for")
    add("--var-weights", metavar="COLUMN", help="each row's precision")
    add("--json", action="store_true", help="print one JSON object")
    add = fit.add_argument_group("for files that can be read in two ways").add_argument
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, '.' or ','")
    add("--dates", choices=["day-first", "month-first"], help="how to read 03/04/2024")
    add("--sheet", metavar="NAME", help="the workbook's sheet")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if arguments is None:  # Only then is the process ours to configure.
        _cache_compiled_code()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", bf.BayesfoundWarning)
            fit = _fit(options)
    except bf.BayesfoundError as error:
        print(f"bayesfound: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    notes = [str(w.message) for w in caught if issubclass(w.category, bf.BayesfoundWarning)]
    print(json.dumps(_as_object(fit, options, notes), indent=2) if options.json else fit)
    # On a terminal the print-out has just shown them.
    for note in notes if options.json or not sys.stdout.isatty() else ():
        print(f"bayesfound: warning: {note}", file=sys.stderr)
    return 0


def _fit(options: argparse.Namespace) -> bf.MapFit | bf.Posterior:
    dayfirst = None if options.dates is None else options.dates == "day-first"
    if options.quantile is not None and options.family not in ("gaussian", "quantile"):
        raise bf.BayesfoundError("Give either --quantile or --family.")
    model = bf.Model(
        options.formula,
        bf.File(options.data, options.decimal, dayfirst, options.sheet),
        family=options.family if options.quantile is None else bf.Quantile(options.quantile),
        link=options.link,
        trials=options.trials,
        event=options.event,
        priors=options.priors,
        freq_weights=options.freq_weights,
        var_weights=options.var_weights,
    )
    return model.map() if options.map else model.sample(options.draws, seed=options.seed)


def _as_object(
    fit: bf.MapFit | bf.Posterior, options: argparse.Namespace, notes: list[str]
) -> dict[str, Any]:
    def finite(values: pd.Series) -> dict[str, float | None]:
        return {str(name): x if math.isfinite(x) else None for name, x in values.items()}

    run = {"engine": fit.engine, "seed": fit.seed} if isinstance(fit, bf.Posterior) else {}
    return {
        "formula": "; ".join(options.formula),
        "rows": len(fit.spec.rows),
        **run,
        "summary": {name: finite(row) for name, row in fit.summary().iterrows()},
        "edf": finite(fit.edf),
        "lam": finite(fit.lam),
        "warnings": notes,
    }


def _cache_compiled_code() -> None:
    """Keep compiled kernels between runs, unless the user has configured JAX's cache."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "bayesfound"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
