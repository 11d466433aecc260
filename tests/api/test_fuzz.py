"""Any formula, file or table either works or raises a BayesfoundError.

The seeds are fixed. Set FUZZ_ROUNDS to try more of them.
"""

import datetime
import decimal
import io
import os
import random
import warnings
from contextlib import contextmanager, suppress

import numpy as np
import pandas as pd
import pytest

import bayesfound as bf
from bayesfound.formula.functions import CONTRASTS, LEARNED
from bayesfound.terms import TERMS

SEEDS = range(int(os.environ.get("FUZZ_ROUNDS", "1")))
NAMES = [*"xzafgwxzf", "flag", "count"]
ATOMS = [
    *[*NAMES, "1", "0", "2", "-1", "0.5", "1e308", "1e-320", "99999999999", "inf", "pi", "None"],
    *["True", ".", "y", "'u'", "'all'", "'x*'", "'*'", "''", "`a`", "``", "(0, 1)", "[5, 1]", "[]"],
]
FUNCTIONS = [*TERMS.keys() - {"gp", "rbf", "nn"}, *LEARNED, *CONTRASTS, *"sCCIQc", "offset"]
FUNCTIONS = [*sorted(FUNCTIONS), "log", "exp", "where", "round", "clip", "minimum", "factor"]
KEYWORDS = ["k", "by", "lam", "period", "degree", "df", "knots", "levels", "raw", "standardize"]
JOINS = [" + "] * 8 + [*":*-/^|~&<,%", "**", "||", ", ", " == ", " %in% ", " "]
CELLS = [
    *'",;|\t \r\n\0-.%$é\ufeff\u2028',
    *["", "NA", "inf", "1e999", "TRUE", "Total", "1,5", "007", "²", "٣", "9" * 400, "0x1F", "1_0"],
    *[
        "2024-13-45",
        "0001-01-01",
        "9999-12-31",
        "1/2/3",
        "25:61",
        "12:30",
        "2024-01-01T00:00+25:00",
    ],
]
TABLE = pd.DataFrame(
    {
        "y": np.arange(12) % 5 + 0.5,
        "x": np.arange(12) ** 2,
        "f": list("abc") * 4,
        "d": pd.date_range("2024-01-13", periods=12, freq="9D"),
    }
)
FORMULA = "y ~ x + f + d"
VALUES = [
    *[None, pd.NA, pd.NaT, np.nan, np.inf, True, 10**400, 2**63, 1j, b"a", "a", "1.5", "", [1], {}],
    *[(1, 2), decimal.Decimal("NaN"), decimal.Decimal(2), pd.Interval(0, 1), pd.Period("2024-01")],
    *[datetime.date(1, 1, 1), datetime.time(3), datetime.timedelta(1), np.datetime64("2024")],
    *[pd.Timestamp(0, tz="UTC"), np.ones(2), object()],
]


@contextmanager
def works_or_is_refused(given):
    with warnings.catch_warnings(), suppress(bf.BayesfoundError):
        warnings.simplefilter("ignore", bf.BayesfoundWarning)
        try:
            yield
        except Exception as error:
            error.add_note(f"The input was {given!r}")
            raise


def expression(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(NAMES if rng.random() < 0.7 else ATOMS)
    if rng.random() < 0.4:
        return expression(rng, depth - 1) + rng.choice(JOINS) + expression(rng, depth - 1)
    options = (f", {name}={rng.choice(ATOMS)}" for name in rng.sample(KEYWORDS, rng.randrange(2)))
    return f"{rng.choice([*FUNCTIONS, *[''] * 6])}({expression(rng, depth - 1)}{''.join(options)})"


def mutated(rng, content, pieces):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content) + 1)
        content = content[:at] + rng.choice(pieces) + content[at + rng.choice([0, 0, 1, 4]) :]
    return content


@pytest.mark.parametrize("seed", SEEDS)
def test_formulas(mixed, seed):
    rng, data, fitted = random.Random(seed), mixed.head(30), 0
    for _ in range(600):
        formula = f"y ~ {expression(rng, 3)}"
        formula = mutated(rng, formula, [*ATOMS, *JOINS, *CELLS]) if rng.random() < 0.1 else formula
        with works_or_is_refused(formula):
            assert np.isfinite(bf.Model(formula, data).design(data)).all(axis=None)
            fitted += 1
    assert fitted > 100


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("stream", [False, True])
def test_text_files(tmp_path, seed, stream):
    rng, file, fitted = random.Random(seed), bf.File(tmp_path / "data.csv", stream=stream), 0
    fit = bf.Model(FORMULA, TABLE).map()
    for _ in range(100):
        separator, decimal_mark = rng.choice([",.", ";,", "\t."])
        spelling = rng.choice(["%Y-%m-%d", "%d/%m/%Y", "%b %d, %Y"])
        text = TABLE.to_csv(index=False, sep=separator, decimal=decimal_mark, date_format=spelling)
        encoding = rng.choice(["utf-8", "utf-8", "utf-16", "cp1252"])
        file.path.write_bytes(content := mutated(rng, text, CELLS).encode(encoding, "replace"))
        with works_or_is_refused(content):
            fitted += len(bf.Model(FORMULA, file)._rows) > 0
        with works_or_is_refused(content):
            fit.predict(file)
    assert fitted


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_damaged_binary_files(tmp_path, seed, suffix):
    rng, path, whole = random.Random(seed), tmp_path / f"data.{suffix}", io.BytesIO()
    TABLE.to_excel(whole) if suffix == "xlsx" else TABLE.to_parquet(whole)
    refused = 0
    for _ in range(60):
        content = bytearray(whole.getvalue())
        content[at := rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content)
        with works_or_is_refused((at, content[at])):
            refused += 1
            bf.Model(FORMULA, path)
            refused -= 1
    assert refused > 5


@pytest.mark.parametrize("seed", SEEDS)
def test_tables_of_odd_objects(seed):
    rng, fit, fitted = random.Random(seed), bf.Model(FORMULA, TABLE).map(), 0
    for _ in range(200):
        data, name = {name: list(TABLE[name]) for name in TABLE}, rng.choice("yxfd")
        for value in rng.sample(VALUES, rng.randint(1, 2)):
            for row in rng.sample(range(12), rng.choice([1, 6, 12])):
                data[name][row] = value
        with works_or_is_refused(data[name]):
            fitted += len(bf.Model(FORMULA, data)._rows) > 0
        with works_or_is_refused(data[name]):
            assert len(fit.predict(data)) == 12
    assert fitted > 10
