"""Models and fits as text."""

from collections.abc import Sequence

import pandas as pd

from bayesfound.model.design import INTERCEPT
from bayesfound.model.latent_model import WIDTH_LABEL, LatentModel
from bayesfound.priors.scalar import DEFAULT_WIDTH
from bayesfound.results.tables import number_text, summary_text


def describe_model(model: LatentModel) -> str:
    lists = _listed("Terms", term_lines(model)), _listed("Priors", prior_lines(model))
    return "\n\n".join(filter(None, [_header(model, "Model"), *lists, "\n".join(model.notes)]))


def term_lines(model: LatentModel) -> list[tuple[str, str]]:
    terms = []
    for predictor in model.predictors:
        design = predictor.design
        own = [(INTERCEPT, "1 column")] * design.intercept
        own += [(each.label, each.description) for each in design.parts]
        own += [(label, "coefficient fixed at 1") for label in design.offsets]
        terms += [(predictor.named(label), text) for label, text in own]
    return terms


def describe_fit(
    model: LatentModel,
    heading: str,
    summary: pd.DataFrame,
    edf: pd.Series,
    lam: pd.Series,
    remarks: Sequence[str],
) -> str:
    sections = [_header(model, heading), summary_text(summary).to_string()]
    if len(shown := smoothing_text(model, edf, lam)):
        sections.append(f"{shown.to_string()}\nTotal edf {edf.sum():.2f}")
    return "\n\n".join(filter(None, [*sections, "\n".join([*model.notes, *remarks])]))


def smoothing_text(model: LatentModel, edf: pd.Series, lam: pd.Series) -> pd.DataFrame:
    penalised = {block.label for block in model.penalised} | {term.label for term in model.indexed}
    labels = [
        name
        for label in edf.index
        for name in [label, *(n for n in lam.index if n.startswith(f"{label}[") and n not in edf)]
        if name in penalised or name in lam
    ]
    smoothing = {"edf": edf.map("{:.2f}".format), "lam": lam.dropna().map("{:.4g}".format)}
    return pd.DataFrame(smoothing).loc[labels].dropna(axis=1, how="all").fillna("")


def _header(model: LatentModel, heading: str) -> str:
    return f"{heading}: {'; '.join(model.formulas)}\n{facts_of(model)}"


def facts_of(model: LatentModel) -> str:
    response, family = model.response, model.family
    facts = [
        f"{family.title} family",
        f"{family.link} link" + f" on {family.transform} y" * (family.transform != "identity"),
        f"{len(model.rows):,} rows",
    ]
    if response.classes:
        first, *rest = response.classes.values
        own = (
            f"the baseline class is {first}"
            if family.is_by_class
            else f"classes from {first} up to {rest[-1]}"
        )
        facts.append(
            f"the event is {response.expression.text} = {rest[0]}"
            if family.response == "event"
            else own
        )
    if response.errors:
        facts.append(f"standard errors {response.errors}")
    if response.trials:
        facts.append(f"trials {response.trials}")
    if response.freq_weights:
        facts.append(f"{model.count:,.10g} observations by the weights {response.freq_weights}")
    if response.var_weights:
        facts.append(f"variance weights {response.var_weights}")
    return ", ".join(facts)


def _listed(title: str, pairs: Sequence[tuple[str, str]]) -> str:
    width = max((len(name) for name, _ in pairs), default=0)
    return "\n".join([title, *(f"  {name:<{width}}  {text}" for name, text in pairs)])


def prior_lines(model: LatentModel) -> list[tuple[str, str]]:
    lines = {}
    for predictor, layout, run in model.parts:
        width = f"{DEFAULT_WIDTH * predictor.spread:.4g}"
        if any(
            b.label == predictor.named(WIDTH_LABEL)
            for b in model.penalised
            if b.latent.start == run.start
        ):
            width = f"tau[{predictor.named(WIDTH_LABEL)}]"
        for column in layout.unpenalised:
            name = predictor.named(column.label) + ("" if column.name else ", unpenalised part")
            if column.prior.kind != "default":
                lines[predictor.named(column.name) if column.name else name] = column.prior.text
            elif column.name == INTERCEPT:
                centre = number_text(predictor.centre, predictor.spread)
                lines[name] = f"Normal({centre}, {width}) at the columns' means"
            else:
                columns = "the step between two values" if column.step else "orthonormal columns"
                lines[name] = f"Normal(0, {width}) on {columns}"
    notes = {i: each.term.prior_note for each in model.indexed for i in each.hyperparameters}
    for i, hyper in enumerate(model.hyperparameters):
        if hyper.prior:
            lines[hyper.shown] = hyper.prior.text + notes.get(i, "") * (hyper.name != hyper.shown)
    lines |= {name: f"lam = {lam:g}" for name, lam in model.lams.items() if not pd.isna(lam)}
    return list(lines.items())
