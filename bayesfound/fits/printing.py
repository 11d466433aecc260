"""Models and fits as text."""

import math
from collections.abc import Sequence

import pandas as pd

from bayesfound.design import INTERCEPT
from bayesfound.priors import DEFAULT_WIDTH
from bayesfound.spec import Spec


def describe_model(spec: Spec) -> str:
    terms = [(INTERCEPT, "1 column")] * spec.design.intercept
    terms += [(term.label, term.description) for term in spec.design.terms]
    terms += [(label, "coefficient fixed at 1") for label in spec.design.offsets]
    sections = [_header(spec, "Model"), _listed("Terms", terms), _listed("Priors", _priors(spec))]
    return "\n\n".join(filter(None, [*sections, "\n".join(spec.notes)]))


def describe_fit(
    spec: Spec,
    heading: str,
    summary: pd.DataFrame,
    edf: pd.Series,
    lam: pd.Series,
    remarks: Sequence[str],
) -> str:
    table = pd.DataFrame(
        [[_number(x, row.sd) for x in row[1:5]] for row in summary.itertuples()],
        summary.index,
        [*summary.columns[:2], "2.5%", "97.5%"],
    )
    for name in summary.columns[4:]:
        table[name] = summary[name].map(("{:.3f}" if name == "r_hat" else "{:.0f}").format)
    sections = [_header(spec, heading), table.replace("nan", "").to_string()]
    if len(lam):
        smoothing = {"edf": edf[lam.index].map("{:.2f}".format), "lam": lam.map("{:.4g}".format)}
        sections.append(f"{pd.DataFrame(smoothing).to_string()}\nTotal edf {edf.sum():.2f}")
    return "\n\n".join(filter(None, [*sections, "\n".join([*spec.notes, *remarks])]))


def _header(spec: Spec, heading: str) -> str:
    design = spec.design
    facts = [f"{spec.family.name} family", f"{spec.family.link} link", f"{len(spec.rows):,} rows"]
    if design.freq_weights:
        facts.append(f"{spec.count:,.10g} observations by the weights {design.freq_weights}")
    if design.var_weights:
        facts.append(f"variance weights {design.var_weights}")
    return f"{heading}: {design.formula}\n{', '.join(facts)}"


def _listed(title: str, pairs: Sequence[tuple[str, str]]) -> str:
    width = max((len(name) for name, _ in pairs), default=0)
    return "\n".join([title, *(f"  {name:<{width}}  {text}" for name, text in pairs)])


def _priors(spec: Spec) -> list[tuple[str, str]]:
    width = f"{DEFAULT_WIDTH * spec.spread:.4g}"
    lines = {}
    for column in spec.layout.unpenalised:
        name = column.label if column.name else f"{column.label}, unpenalised part"
        if column.prior.kind != "default":
            lines[column.name or name] = column.prior.text
        elif column.name == INTERCEPT:
            lines[name] = (
                f"Normal({_number(spec.centre, spec.spread)}, {width}) at the columns' means"
            )
        else:
            lines[name] = f"Normal(0, {width}) on orthonormal columns"
    lines |= {scale.name: scale.prior.text for scale in spec.scales if scale.prior}
    lines |= {name: f"lam = {p.lam:g}" for name, p in spec.parts.items() if p.lam is not None}
    return list(lines.items())


def _number(value: float, sd: float) -> str:
    """Show four digits, or as many more as it takes to resolve the uncertainty."""
    digits = 4
    if sd > 0 and math.isfinite(sd) and value and math.isfinite(value):
        digits = min(
            15, max(4, math.floor(math.log10(abs(value))) - math.floor(math.log10(sd)) + 2)
        )
    return f"{value:#.{digits}g}".removesuffix(".")
