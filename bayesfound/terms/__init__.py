"""The terms of a predictor. A new one is a module here and an entry in `TERMS`."""

from collections.abc import Callable

from bayesfound.formula.expressions import Call
from bayesfound.terms.base import Term, Training
from bayesfound.terms.gp import learn_gp
from bayesfound.terms.horseshoe import learn_horseshoe
from bayesfound.terms.lasso import learn_lasso
from bayesfound.terms.network import learn_network
from bayesfound.terms.rbf import learn_rbf
from bayesfound.terms.shrunken import learn_ridge
from bayesfound.terms.smooth import learn_smooth
from bayesfound.terms.tensor import learn_tensor

TERMS: dict[str, Callable[[Call, Training], Term]] = {
    "s": learn_smooth,
    "te": learn_tensor,
    "ti": learn_tensor,
    "ridge": learn_ridge,
    "lasso": learn_lasso,
    "horseshoe": learn_horseshoe,
    "rbf": learn_rbf,
    "gp": learn_gp,
    "nn": learn_network,
}
TERM_CALLS = (*TERMS, "offset")
