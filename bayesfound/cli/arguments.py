"""The commands' arguments."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from bayesfound.families import FAMILIES
from bayesfound.results.estimands.contrasts import METHODS, SCALES
from bayesfound.results.prediction.quantity import AVERAGED_KINDS, KINDS
from bayesfound.version import __version__

_DATA = "a CSV or other text file, or a Parquet, Feather, xlsx, Stata, SPSS or SAS file"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"bayesfound: error: {message}. See '{self.prog} --help'.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="bayesfound", description="Bayesian regression and smoothing.")
    parser.add_argument("--version", action="version", version=f"bayesfound {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    fit = commands.add_parser(
        "fit",
        help="fit a formula to a file and print the summary",
        description="Draw from a model's posterior and print the summary.",
        epilog='example: bayesfound fit heights.csv "log(height) ~ sex + s(age, by=sex)"',
    )
    _add_model(fit, 'such as "y ~ x + s(z) + (1|g)", in quotes')
    add = fit.add_argument
    add("--report", metavar="OUT.html", help="write a diagnostic report")
    add("--save", metavar="OUT.nc", help="save the fit, for predict")
    add("--no-data", action="store_true", help="leave the training rows out of the saved fit")

    predict = commands.add_parser(
        "predict",
        help="predict for a file's rows from a saved fit",
        description="Write each row's estimate, sd and interval as CSV.",
        epilog="example: bayesfound predict fit.nc new.csv --keep id --out scores.csv",
    )
    add = predict.add_argument
    add("fit", metavar="FIT.nc", help="what fit --save wrote")
    add("data", metavar="NEW", help=_DATA)
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy a column; repeatable")
    add("--out", metavar="OUT.csv", help="write here instead of to standard output")
    _add_kind(predict, KINDS)
    add("--groups", choices=["fitted", "zero", "new"], default="fitted", help="whose effects")
    add(
        "--loss",
        metavar="LOSS",
        help="add the best decision: under squared, absolute or zero_one loss, or a CSV file of "
        "costs with a row for each true class and a column for each action",
    )

    means = commands.add_parser(
        "means",
        help="print a saved fit's adjusted means, and their contrasts",
        description="Give every row each combination of the columns, and average the predictions.",
        epilog="example: bayesfound means fit.nc dose sex --contrast reference --scale ratio",
    )
    _add_means(means)

    compare = commands.add_parser(
        "compare",
        help="rank formulas by their leave-one-out score",
        description="Fit each formula to the same rows, and rank them by leave-one-out.",
        epilog='example: bayesfound compare heights.csv "height ~ age" "height ~ s(age)"',
    )
    _add_model(compare, "two or more, with the same response")
    compare.add_argument("--group", metavar="COLUMN", help="leave out this column's groups whole")

    for command in (fit, predict):
        command.add_argument(
            "--stream",
            action=argparse.BooleanOptionalAction,
            help="read the file a block at a time (by default, if it is large)",
        )
    for command in (fit, predict, means, compare):
        add = command.add_argument_group("for files that can be read in two ways").add_argument
        add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, '.' or ','")
        add("--dates", choices=["day-first", "month-first"], help="how to read 03/04/2024")
        add("--sheet", metavar="NAME", help="the workbook's sheet")
    return parser


def _add_model(command: argparse.ArgumentParser, formulas: str) -> None:
    add = command.add_argument
    add("data", metavar="DATA", help=_DATA)
    add("formula", nargs="+", metavar="FORMULA", help=formulas)
    add("--family", default="gaussian", metavar="F", help=f"one of {', '.join(FAMILIES)}")
    add("--quantile", type=float, metavar="Q", help="model this quantile, in place of a family")
    add("--link", metavar="L", help="a link other than the family's usual one")
    add("--trials", metavar="COLUMN", help="each row's number of trials, for the binomial family")
    add("--se", metavar="COLUMN", help="each row's known standard error, as in a meta-analysis")
    add("--levels", metavar="A,B,C", help="the ordinal family's classes, lowest first")
    add("--event", metavar="LABEL", help="the outcome whose probability is modelled")
    add("--map", action="store_true", help="find the mode instead of sampling")
    add("--priors", choices=["flat"], help="flat priors; with --map, least squares or REML")
    add("--seed", type=int, metavar="N", help="make the draws repeatable")
    add("--draws", type=int, default=1000, metavar="N", help="draws in each of 4 chains (1000)")
    add("--freq-weights", metavar="COLUMN", help="how many observations each row stands for")
    add("--var-weights", metavar="COLUMN", help="each row's precision")
    add("--json", action="store_true", help="print one JSON object")


def _add_kind(command: argparse.ArgumentParser, kinds: Sequence[str]) -> None:
    add = command.add_argument
    add("--kind", choices=kinds, default="mean", help="what to predict")
    add("--q", type=float, action="append", help="the level, for --kind quantile; repeatable")
    add("--time", type=float, action="append", metavar="T", help="for --kind survival; repeatable")
    add("--prob", type=float, default=0.95, metavar="P", help="the intervals' probability (0.95)")


def _add_means(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("fit", metavar="FIT.nc", help="what fit --save wrote")
    add(
        "columns", nargs="*", metavar="COLUMN", help="set to each level, or to a number's quartiles"
    )
    add(
        "--at",
        action="append",
        default=[],
        metavar="COLUMN=A,B",
        help="set these values; repeatable",
    )
    add("--within", action="append", metavar="COLUMN", help="split the rows by this; repeatable")
    add("--data", metavar="FILE", help="average over these rows, and not the training rows")
    add("--weights", metavar="COLUMN", help="post-stratify: --data has cells of these sizes")
    add("--balanced", action="store_true", help="weigh other factors' levels equally")
    add("--slope", metavar="COLUMN", help="average the derivative in this column")
    _add_kind(command, AVERAGED_KINDS)
    add("--groups", choices=["population", "fitted", "zero"], help="whose effects")
    add("--parameter", metavar="NAME", help="one that has its own formula, such as sigma")
    add("--simultaneous", action="store_true", help="intervals that hold all the values at once")
    add("--json", action="store_true", help="print one JSON object")
    add = command.add_argument_group("contrasts, which any of these adds").add_argument
    add(
        "--contrast",
        nargs="?",
        const="pairwise",
        choices=METHODS,
        help="which levels to compare (pairwise)",
    )
    add("--over", metavar="COLUMN", help="whose levels to compare (the first column's)")
    add("--scale", choices=SCALES, help="how to compare them (difference)")
    add("--reference", metavar="LEVEL", help="compare the others with this level")
