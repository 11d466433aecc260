"""`Smooth`: a roughness prior for a user's own NumPyro program."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.runtime import computing
from bayesfound.data.sources import open_source
from bayesfound.data.table import Table, name_rows
from bayesfound.formula.expressions import Call, Constant
from bayesfound.formula.parser import parse_formula
from bayesfound.model.assembly import learn_design, read_training
from bayesfound.model.predictor import Predictor
from bayesfound.priors.choices import PriorChoices
from bayesfound.priors.diagonal import DiagonalPrior
from bayesfound.priors.scalar import DEFAULT_WIDTH, standard_half_t
from bayesfound.programs.described import CURVE, MEDIAN, NOTE, TEXT
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.estimands.effects import Estimand
from bayesfound.results.estimands.grid import Domain, Grid
from bayesfound.terms import TERMS

_SPLINES = ("s", "te", "ti")
_HALF_T_MEDIAN = 0.7649
STRAIGHT_CURVATURE = 4 / 3 / DEFAULT_WIDTH**2
"""That of the log prior of a straight part, at 0."""


class Smooth:
    """A spline f = `basis` @ β whose prior is ∝ exp(−λ·βᵀ`penalty`β/2), with λ learned.

    Knots are learned once, from `data`. f has mean 0 over those rows, so a program needs its own
    intercept.

    Parameters
    ----------
    term
        One ``s()``, ``te()`` or ``ti()``, as in a formula.
    data
        A table with no missing values, since its rows must line up with the program's.
    """

    def __init__(self, term: str, data: object) -> None:
        problem = f"Smooth takes one s(), te() or ti() term, such as 's(t)', and not {term!r}."
        if not isinstance(term, str) or "~" in term:
            raise BayesfoundError(problem)
        formula = replace(parse_formula(f"y ~ {term}", [*TERMS]), response=Constant("", 0))
        first, *others = formula.tokens
        if others or not isinstance(first, Call) or first.function not in _SPLINES:
            raise BayesfoundError(problem)
        with computing(0):
            data = _as_table(data, formula.named_columns)
            [(_, _, products)], training, _ = read_training([formula], data, [], "drop")
            self._rows = training.table
            self._read(data)  # Refuses missing values.
            self._design = learn_design(formula, True, products, training)
            limits.check_array(len(self._rows) * self._design.width, "The basis", "Lower k.")
            factor = self._design.reduce(self._rows, lambda t: (np.zeros(len(t)), np.ones(len(t))))
            self._layout = Predictor(self._design, factor, 0.0, 1.0).lay_out(PriorChoices(None, {}))
        # A factor in by= brings a term for its levels' means.
        (self._term,) = (each for each in self._design.terms if not each.coef_names)
        self._training = self._columns(self._rows)

    @property
    def penalty(self) -> Array:
        """S with βᵀSβ = ∫f''² in the data's units, summed over any margins or levels.

        For a long-tailed column the integral is weighted, as in a formula.
        """
        diagonal = np.zeros(self._layout.size)
        for block in self._layout.penalised:
            diagonal[block.latent] = np.array(block.gains) ** -2 @ block.weights
        return np.diag(diagonal[1:])

    def basis(self, data: object = None) -> Array:
        """Return shape (rows, columns): the unpenalised columns, then the curved ones."""
        return self._training.copy() if data is None else self._columns(self._read(data))

    def sample(
        self, name: str, data: object = None, *, scale: AnyArray = 1.0, tau: AnyArray = None
    ) -> AnyArray:
        """Sample f inside a program, outside any plate, and return it at the rows of `data`.

        The sites are ``name`` (those values), ``name_coef`` (β), ``name_tau`` (the root mean
        square of the curved part), and ``name_linear`` and ``name_z``, which are standardised.

        Parameters
        ----------
        scale
            The rough size of f. τ is half-Student-t(3, 2.5·scale), and the straight part has the
            same tails, so the data can overrule a poor guess.
        tau
            A distribution for τ instead, or its value.
        """
        layout, scale = self._layout, jnp.asarray(scale)
        lams = [lam for block in layout.penalised for lam in block.lams.values()]
        gains = [gain for block in layout.penalised for gain in block.gains]
        learned = iter(self._taus(name, lams.count(None), scale, tau))
        taus = (
            next(learned) if lam is None else jnp.asarray(gain / lam**0.5)
            for lam, gain in zip(lams, gains, strict=True)
        )
        parts, sds, notes = [], [], {NOTE: "internal", CURVE: self._estimand, MEDIAN: 0.0}
        if straight := len(layout.order) - 1:
            prior = dist.StudentT(3.0, 0.0, DEFAULT_WIDTH).expand([straight]).to_event(1)
            parts.append(scale * _outside_plates(f"{name}_linear", prior, notes))
        for block in layout.penalised:
            own = jnp.stack([next(taus) for _ in block.gains], axis=-1)
            sds.append(DiagonalPrior(block.weights.copy()).conditional_sds(own).ravel())
        if sds:
            sd = jnp.concatenate(sds)
            prior = dist.Normal().expand(sd.shape).to_event(1)
            parts.append(sd * _outside_plates(f"{name}_z", prior, notes))
        coef = numpyro.deterministic(f"{name}_coef", jnp.concatenate([jnp.zeros(0), *parts]))
        return numpyro.deterministic(name, jnp.asarray(self.basis(data)) @ coef)

    def __repr__(self) -> str:
        term = self._term
        return f"Smooth: {term.label}, {term.description}, from {len(self._rows):,} rows"

    def _taus(self, name: str, count: int, scale: AnyArray, given: AnyArray) -> list[AnyArray]:
        if not count:
            if given is not None:
                raise BayesfoundError("The term has lam, which sets its tau. Give one of them.")
            return []
        notes: dict[str, object] = {NOTE: "held"}
        if given is None:
            notes[TEXT] = f"HalfStudentT(3, {DEFAULT_WIDTH} × scale)"
            notes[MEDIAN] = _HALF_T_MEDIAN * DEFAULT_WIDTH * scale
            stretch = dist.transforms.AffineTransform(
                0.0, DEFAULT_WIDTH * scale, dist.constraints.positive
            )
            given = dist.TransformedDistribution(standard_half_t(), stretch)
        if isinstance(given, dist.Distribution):
            prior = given.expand([count]).to_event(1) if count > 1 else given
            given = _outside_plates(f"{name}_tau", prior, notes)
        if jnp.shape(given) not in ((), (1,), (count,)):
            raise BayesfoundError(f"tau has shape {jnp.shape(given)}. Give one value, or {count}.")
        return list(jnp.broadcast_to(given, (count,)))

    def _estimand(self, estimate: Array, draws: Array) -> Estimand:
        """Return f as `effect` takes it, given β and draws of it, of shape (draws, columns)."""

        def evaluate(grid: Grid) -> Curves:
            basis = self._columns(grid.points)[None]
            return Curves(basis @ estimate, basis[..., :0], basis @ draws.T)

        term, domain = self._term, Domain.of(self._rows, self._design.factors, None)
        return Estimand(domain, term.variables, term.variables, evaluate, held=term.held)

    def _read(self, data: object) -> Table:
        names = self._rows.columns
        table = open_source(_as_table(data, [*names]), names).table(names, trained=self._rows.types)
        if (incomplete := table.missing(names)[0]).any():
            raise BayesfoundError(
                f"Values are missing in {name_rows(table.index, incomplete)}. Leave those rows out "
                "of the program's data too."
            )
        return table

    def _columns(self, table: Table) -> Array:
        return self._design.columns(table) @ self._layout.to_weights[:, 1:]


def _as_table(data: object, names: Sequence[str]) -> object:
    """Let an array stand for the only column."""
    values = data.values() if isinstance(data, Mapping) else [data]
    if any(isinstance(each, jax.core.Tracer) for each in values):
        raise BayesfoundError(
            "A smooth needs its columns' values, and these are traced by JAX. Compute them with "
            "NumPy, and leave MCMC's jit_model_args off."
        )
    is_array = isinstance(data, list | np.ndarray | jax.Array | pd.Series)
    return {names[0]: data} if is_array and len(names) == 1 else data


def _outside_plates(name: str, prior: dist.Distribution, notes: Mapping[str, object]) -> AnyArray:
    value = numpyro.sample(name, prior, infer=dict(notes))
    if jnp.shape(value) != prior.shape():
        raise BayesfoundError(
            f"The smooth's site {name} has shape {jnp.shape(value)}, where it needs "
            f"{prior.shape()}. Call sample() outside any plate."
        )
    return value
