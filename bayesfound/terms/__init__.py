"""The components of a predictor. A new one is a module here and an entry in `TERMS`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bayesfound.formula.expressions import Call
from bayesfound.formula.parser import GROUP
from bayesfound.terms.ar1 import learn_ar1
from bayesfound.terms.base import Component, Term, Training
from bayesfound.terms.gp import learn_gp
from bayesfound.terms.groups import learn_grouping
from bayesfound.terms.horseshoe import learn_horseshoe
from bayesfound.terms.indexed import IndexedTerm
from bayesfound.terms.lasso import learn_lasso
from bayesfound.terms.network import learn_network
from bayesfound.terms.rbf import learn_rbf
from bayesfound.terms.shrunken import learn_ridge
from bayesfound.terms.smooth import learn_smooth
from bayesfound.terms.tensor import learn_tensor


class Syntax(NamedTuple):
    """How a call in a formula becomes a component. The options in `labels` hold labels."""

    learn: Callable[[Call, Training], Component]
    labels: tuple[str, ...] = ()


TERMS = {
    GROUP: Syntax(learn_grouping),
    "s": Syntax(learn_smooth),
    "te": Syntax(learn_tensor),
    "ti": Syntax(learn_tensor),
    "ridge": Syntax(learn_ridge),
    "lasso": Syntax(learn_lasso),
    "horseshoe": Syntax(learn_horseshoe),
    "rbf": Syntax(learn_rbf),
    "gp": Syntax(learn_gp),
    "nn": Syntax(learn_network),
    "ar1": Syntax(learn_ar1, labels=("by",)),
}
TERM_CALLS = (*(name for name in TERMS if name != GROUP), "offset")


def by_design(components: Sequence[Component]) -> tuple[tuple[Term, ...], tuple[IndexedTerm, ...]]:
    """Return the components that have dense columns, and those that have indices."""
    dense = tuple(each for each in components if isinstance(each, Term))
    return dense, tuple(each for each in components if isinstance(each, IndexedTerm))
