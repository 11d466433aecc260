"""The terms of a predictor. A new one is a module here and an entry in `TERMS`."""

from collections.abc import Callable

from bayesfound.data.expressions import Call
from bayesfound.terms.base import Term, Training
from bayesfound.terms.ridge import learn_ridge
from bayesfound.terms.smooth import learn_smooth

TERMS: dict[str, Callable[[Call, Training], Term]] = {"s": learn_smooth, "ridge": learn_ridge}
