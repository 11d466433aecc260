"""scikit-learn estimators, for pipelines and searches. They need the ``sklearn`` extra."""

import math
from collections.abc import Container, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any, Self

import narwhals as nw
import numpy as np
import pandas as pd
from scipy import sparse

from bayesfound.api.model import Model
from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, require_choice
from bayesfound.data.text import FEW_LEVELS
from bayesfound.families import get_family
from bayesfound.formula.expressions import Column
from bayesfound.formula.parser import parse_formula
from bayesfound.model.design import INTERCEPT
from bayesfound.results.prediction.extrapolation import expecting_extrapolation
from bayesfound.terms import TERM_CALLS

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
    from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "bayesfound.sklearn needs scikit-learn. Install it, or bayesfound's 'sklearn' extra."
    ) from error

_EVERY_COLUMN = "ridge('*')"


class _Estimator(BaseEstimator):
    """
    Parameters
    ----------
    formula
        The terms, as in ``"s(age) + sex"``, or a whole formula, whose left side then names y. An
        array's columns are x0, x1, and so on. By default it is a ridge on every column.
    family, link, priors
        As for `Model`.
    method
        ``"map"`` for the mode, or ``"sample"`` for the full posterior.
    draws, chains, random_state
        For ``"sample"``.

    Attributes
    ----------
    model_, fit_
        The `Model`, and its `MapFit` or `Posterior`.
    estimators_
        In their place, a regressor for each column of a y that has several.
    """

    def __init__(
        self,
        formula: str | list[str] | None = None,
        *,
        family: Any = None,
        link: str | None = None,
        priors: str | Mapping[str, object] | None = None,
        method: str = "map",
        draws: int = 1000,
        chains: int = 4,
        random_state: Any = None,
    ) -> None:
        self.formula, self.family, self.link, self.priors = formula, family, link, priors
        self.method, self.draws, self.chains = method, draws, chains
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_") or bool(getattr(self, "estimators_", ()))

    def _table(self, X: Any, reset: bool) -> pd.DataFrame:
        """A table keeps its columns' types. Missing values are refused, as is the custom."""
        if reset and hasattr(self, "fit_"):  # A fit that fails must not leave the last one.
            del self.fit_
        native = nw.from_native(X, eager_only=True, pass_through=True)
        is_named = isinstance(native, nw.DataFrame) and all(
            isinstance(c, str) for c in native.columns
        )
        if is_named:
            validate_data(self, X, reset=reset, skip_check_array=True)
            table = native.to_pandas().reset_index(drop=True)
        else:
            values = validate_data(self, X, reset=reset, accept_sparse="csr")
            if sparse.issparse(values):
                limits.check_array(math.prod(values.shape), "X, made dense,", "Use fewer columns.")
                values = values.toarray()
            table = pd.DataFrame(values)
        if reset:
            numbered = [f"x{j}" for j in range(self.n_features_in_)]
            self._columns = self._renamed(list(getattr(self, "feature_names_in_", numbered)))
        table = table.set_axis(self._columns, axis=1)
        for name, numbers in _numbers_in_text(table).items() if reset else ():
            table[name] = numbers
        if not reset and (gaps := [c for c in self.fit_._variables if table[c].hasnans]):
            raise BayesfoundError(f"{listing(gaps)} has missing values (NaN). Impute them first.")
        return table

    def _renamed(self, names: list[str]) -> list[str]:
        """A column may be called sigma or Intercept, but a coefficient may not."""
        family = self.family or ("gaussian" if isinstance(self, RegressorMixin) else "bernoulli")
        parameters = get_family(family, None, False).parameters
        taken = {INTERCEPT, *(parameter.name for parameter in parameters)}
        taken = {name for name in taken if name not in str(self.formula)}
        return [_unused(name, names) if name in taken else name for name in names]

    def _target(self, y: Any, **checks: Any) -> Array:
        if y is None:
            raise BayesfoundError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        return check_array(y, ensure_2d=False, input_name="y", **checks)

    def _fit(self, table: pd.DataFrame, y: Any, weights: Array | None, **options: Any) -> Self:
        require_choice("method", self.method, ("map", "sample"))
        check_consistent_length(table, y)
        given = self.formula or _EVERY_COLUMN
        first, *others = given if isinstance(given, list | tuple) else [given]
        if not isinstance(first, str):
            raise BayesfoundError("formula must be a string, such as 's(x0) + x1'.")
        first = first if "~" in first else f"{_unused('y', table)} ~ {first}"
        response = parse_formula(first, TERM_CALLS).response
        if not isinstance(response, Column) or response.text in table:
            raise BayesfoundError(
                f"The formula's left side, {response.text}, must be a plain name that X does not "
                "have. Leave it out; to transform y use TransformedTargetRegressor."
            )
        added, counts = {response.text: y}, None
        if weights is not None:
            added[counts := _unused("sample_weight", table)] = weights
        self.model_ = model = Model(
            [first, *others],
            pd.concat([table, pd.DataFrame(added)], axis=1),
            link=self.link,
            priors=self.priors,
            freq_weights=counts,
            missing="error",
            progress=False,
            **options,
        )
        if self.method == "map":
            self.fit_: Any = model.map(progress=False)
        else:
            seed = self.random_state
            seed = seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31)
            self.fit_ = model.sample(self.draws, self.chains, seed=int(seed), progress=False)
        return self


class BayesRegressor(RegressorMixin, _Estimator):
    __doc__ = f"A regression; the family is gaussian by default.\n{_Estimator.__doc__}"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`sample_weight` says how many observations each row stands for."""
        self.estimators_: list[Self] = []
        table, y = self._table(X, reset=True), self._target(y, dtype=float)
        if y.ndim > 1 and y.shape[1] > 1:
            self.estimators_ = [clone(self).fit(X, own, sample_weight) for own in y.T]
            return self
        table, y, weights = _weighed(table, y.ravel(), sample_weight, self.formula)
        if self.family in ("categorical", "hinge"):
            raise BayesfoundError(f"The {self.family} family is for classes. Use BayesClassifier.")
        return self._fit(table, y, weights, family=self.family or "gaussian")

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the means and, if asked, the sd of a new observation at each row."""
        check_is_fitted(self)
        if self.estimators_:
            found = np.stack([own.predict(X, return_std) for own in self.estimators_], axis=-1)
            return tuple(found) if return_std else found
        table = self._table(X, reset=False)
        with expecting_extrapolation():
            means = self.fit_.predict(table)["estimate"].to_numpy(copy=True)
            if not return_std:
                return means
            sd = self.fit_.predict(table, kind="observation")["sd"].to_numpy(copy=True)
        if np.isnan(sd).any():
            raise BayesfoundError("This mode has no standard deviation. Use method='sample'.")
        return means, sd

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class BayesClassifier(ClassifierMixin, _Estimator):
    __doc__ = f"A classifier; by default bernoulli, or categorical.\n{_Estimator.__doc__}"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`sample_weight` says how many observations each row stands for."""
        table, y = self._table(X, reset=True), column_or_1d(self._target(y, dtype=None), warn=True)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        table, codes, weights = _weighed(table, codes, sample_weight, self.formula)
        self._seen, codes = np.unique(codes, return_inverse=True)
        if len(self._seen) < 2:
            raise BayesfoundError("The rows that count have only 1 class. Add rows of another.")
        if len(self._seen) > 2 and not self.__sklearn_tags__().classifier_tags.multi_class:
            raise BayesfoundError(
                f"Only binary classification is supported. The {self.family} family cannot take "
                f"{len(self._seen)} classes: use 'categorical', or OneVsRestClassifier."
            )
        family = self.family or ("bernoulli" if len(self._seen) == 2 else "categorical")
        require_choice("family", family, ("bernoulli", "categorical", "hinge"))
        self._names = [str(label) for label in self.classes_[self._seen]]
        event = None if family == "categorical" else self._names[1]
        labels = pd.Categorical.from_codes(codes, self._names)
        return self._fit(table, labels, weights, family=family, event=event)

    def predict(self, X: Any) -> Array:
        if np.isnan(chances := self._chances(X)).any():
            raise BayesfoundError(
                "Some rows combine levels as no training row did. Put those terms in ridge()."
            )
        return self.classes_[chances.argmax(axis=1)]

    @available_if(lambda self: self.family != "hinge")
    def predict_proba(self, X: Any) -> Array:
        return self._chances(X)

    @available_if(lambda self: self.family != "hinge")
    def predict_log_proba(self, X: Any) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self._chances(X))

    @available_if(lambda self: self.family == "hinge")
    def decision_function(self, X: Any) -> Array:
        check_is_fitted(self)
        with expecting_extrapolation():
            return self.fit_.predict(self._table(X, reset=False))["estimate"].to_numpy(copy=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.family in (None, "categorical")
        return tags

    def _chances(self, X: Any) -> Array:
        check_is_fitted(self)
        table = self._table(X, reset=False)
        chances = np.zeros((len(table), len(self.classes_)))
        with expecting_extrapolation():
            chances[:, self._seen] = self.fit_._chances(table)[self._names]
        return chances


def _weighed(
    table: pd.DataFrame, y: Array, given: Any, formula: object
) -> tuple[pd.DataFrame, Array, Array | None]:
    if given is None:
        return table, y, None
    weights = np.full(len(y), given, float) if np.isscalar(given) else np.asarray(given, float)
    if weights.shape != (len(table),) or len(y) != len(table):
        raise BayesfoundError(
            f"y and sample_weight need one number for each of {len(table):,} rows."
        )
    if not weights.any():
        raise BayesfoundError("Every sample weight is zero. Give some rows a positive weight.")
    kept, fewest = weights != 0, 1 if formula else table.shape[1] + 2
    # Shares of the sample, as boosting gives them, or too few observations to fit.
    if 0 < weights.sum() < min(kept.sum() - 1e-9, fewest + 1e-5):
        weights = weights * kept.sum() / weights.sum()
    return table[kept].reset_index(drop=True), y[kept], weights[kept]


def _numbers_in_text(table: pd.DataFrame) -> dict[str, pd.Series]:
    """scikit-learn reads text such as 1.5 as a number. Digits, or a few values, are labels."""
    found = {}
    for name in (name for name, kind in table.dtypes.items() if kind.kind == "O"):
        text = table[name]
        if pd.api.types.infer_dtype(text) == "string" and not text.str.isdigit().all():
            with suppress(ValueError):
                if (numbers := text.astype(float)).nunique() == text.nunique() > FEW_LEVELS:
                    found[name] = numbers
    return found


def _unused(name: str, taken: Container[str]) -> str:
    return name if name not in taken else _unused(f"{name}_", taken)
