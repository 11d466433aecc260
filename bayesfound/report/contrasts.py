"""The report's tables of adjusted means and their contrasts."""

from collections.abc import Iterator

from bayesfound.base.errors import listing
from bayesfound.data.table import Withheld
from bayesfound.report.blocks import Rows, Text
from bayesfound.results.estimands.grid import Domain, distinct_rows
from bayesfound.results.prediction.forecaster import Forecaster
from bayesfound.results.tables import summary_text

_MOST_FACTORS, _MOST_LEVELS = 12, 30
_MOST_PAIRED = 6  # More levels are compared with the first alone.


def contrast_tables(fit: Forecaster) -> Iterator[Rows | Text]:
    if isinstance(fit._rows, Withheld):
        return
    prediction = fit._prediction("mean")
    notes: dict[str, None] = {}
    domain = Domain(fit._all_rows, prediction.factors)
    names = dict.fromkeys(prediction.reads(()).needed)
    factors = [x for x in names if domain.is_discrete(x) and x not in fit._group_columns]
    sizes = {name: len(distinct_rows(fit._all_rows, [name])) for name in factors}
    shown = [name for name in factors if 1 < sizes[name] <= _MOST_LEVELS][:_MOST_FACTORS]
    for name in shown:
        means = fit.means(name)
        contrasts = means.contrast("pairwise" if sizes[name] <= _MOST_PAIRED else "reference")
        yield Rows.of(summary_text(means.summary()).iloc[:, :4], f"{means._title}, by {name}.")
        yield Rows.of(
            summary_text(contrasts.summary()),
            f"Differences in {name}, each with its own 95% interval.",
        )
        notes |= dict.fromkeys(means._curves.notes)
    yield from map(Text, notes)
    if others := [name for name in factors if name not in shown and sizes[name] > 1]:
        yield Text(f"For {listing(others)}, use means() and contrast().")
