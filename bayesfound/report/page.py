"""`report()`: one HTML page that needs no network and runs no script."""

import os
import warnings
from pathlib import Path

import jinja2

from bayesfound.base.errors import BayesfoundError, BayesfoundWarning
from bayesfound.base.runtime import progress_bar, quietly
from bayesfound.data.atomic import destination, replacing
from bayesfound.programs.fits import ProgramFit
from bayesfound.report.blocks import Section, Text
from bayesfound.report.canvas import detached
from bayesfound.report.sections import Contents
from bayesfound.results.prediction.forecaster import Forecaster
from bayesfound.version import __version__

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("bayesfound.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(fit: Forecaster | ProgramFit, path: str | os.PathLike[str], data: object) -> Path:
    target, contents, sections = destination(path), Contents(fit, data), []
    if isinstance(fit, ProgramFit) and data is not None:
        fit._new_arguments(
            data
        )  # Arguments that cannot be used are an error, and not a missing section.
    skipped = []
    parts = {
        "Model and priors": contents.model,
        "Summary": contents.summary,
        "Effects": contents.effects,
        "Contrasts": contents.contrasts,
        "Checks": contents.checks,
        "Checks on held-out rows": contents.held_out,
        "Convergence": contents.convergence,
        "Posterior predictive check": contents.replicates,
        "Leave-one-out": contents.left_out,
        "Prior sensitivity": contents.sensitivity,
        "MAP against MCMC": contents.map_against_mcmc,
    }
    bar = progress_bar(len(parts), "Reporting")
    with warnings.catch_warnings(), detached(), bar, quietly():
        # The page itself says what these would, and its tables hold the names that a font lacks.
        warnings.simplefilter("ignore", BayesfoundWarning)
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        for title, blocks in parts.items():
            section = Section(title)
            try:
                for block in blocks():
                    section.blocks.append(block)
            except BayesfoundError as error:
                section.blocks.append(Text(f"Not available. {error}"))
                skipped.append(title)
            sections += [section] * bool(section.blocks)
            bar.update()
    page = _TEMPLATES.get_template("page.html").render(
        title=contents.title[0],
        subtitle=contents.title[1],
        problems=[finding for finding in contents.findings if finding.problem],
        cautions=contents.cautions,
        checks=len(contents.findings),
        agreement=contents.agreement,
        sections=sections,
        skipped=skipped,
        seed=fit.seed if hasattr(fit, "engine") else None,  # type: ignore[union-attr]
        version=__version__,
    )
    with replacing(target) as draft:
        draft.write_text(page, "utf-8", errors="replace")
    return target
