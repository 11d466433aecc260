"""Sizes past which input is refused before anything is allocated."""

from bayesfound.base.errors import BayesfoundError

FORMULA_CHARACTERS = 100_000
FORMULA_NESTING = 50
FORMULA_TERMS = 20_000
COLUMNS = 6_000
LEVELS = 5_000_000
CLASSES = 50
EFFECTS = 30  # For each level of one grouping factor.
POLYNOMIAL_DEGREE = 50
CHAINS = 1_000
EFFECT_POINTS = 5_000
BALANCED_ROWS = 1_000_000
ARRAY_BYTES = 4 * 2**30


def check_columns(count: int, owner: str, remedy: str) -> None:
    if count > COLUMNS:
        raise BayesfoundError(
            f"{owner} needs {count:,} columns, and the limit is {COLUMNS:,}. {remedy}"
        )


def check_effects(count: int, factor: str) -> None:
    if count > EFFECTS:
        raise BayesfoundError(
            f"Each group of {factor} would have more than {EFFECTS} effects. "
            f"For a factor's levels within groups, write (1|{factor}:factor)."
        )


def check_array(values: int, what: str, remedy: str) -> None:
    if 8 * values > ARRAY_BYTES:
        raise BayesfoundError(
            f"{what} would take {8 * values / 2**30:,.1f} GiB, and the limit for one array is "
            f"{ARRAY_BYTES // 2**30} GiB. {remedy}"
        )
