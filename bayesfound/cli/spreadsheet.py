"""CSV whose text a spreadsheet cannot take for a formula."""

import pandas as pd

_FORMULA = r"\s*[=+\-@＝＋－＠]|[\t\r\n]"
_NEGATIVE_NUMBER = r"\s*-[\d.,]*\d([eE][+-]?\d+)?\s*"


def as_csv(table: pd.DataFrame, has_header: bool = True) -> str:
    """Put an apostrophe before each such cell or heading, which marks it as text."""
    columns = [
        values if values.dtype.kind in "fiubM" else _defused(values) for _, values in table.items()
    ]
    header = has_header and _defused(pd.Series(table.columns)).tolist()
    # With this ending a carriage return inside a cell gets quoted too.
    return pd.concat(columns, axis=1).to_csv(index=False, header=header, lineterminator="\r\n")


def _defused(values: pd.Series) -> pd.Series:
    text = values.astype("str")
    is_risky = text.str.match(f"(?:{_FORMULA})") & ~text.str.fullmatch(_NEGATIVE_NUMBER)
    return text.mask(is_risky, "'" + text)
