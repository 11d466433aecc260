"""NumPyro's distributions, and their parts, as a class's name and its constructor's arguments."""

import inspect
from typing import Any

import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import record

KINDS = (dist.Distribution, transforms.Transform, constraints.Constraint)
_CLASSES = {
    kind.__name__: kind
    for module in (constraints, transforms, dist)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, KINDS)
}
_ATTRIBUTES = {"base_distribution": "base_dist"}


class ForeignError(Exception):
    """An object that only the user's own code could make again."""


def name_of(kind: type) -> str:
    if _CLASSES.get(kind.__name__) is not kind:
        raise ForeignError(kind.__name__)
    return kind.__name__


def arguments_of(part: Any) -> dict[str, Any]:
    listed = inspect.signature(type(part).__init__).parameters.values()
    names = [
        each.name
        for each in listed
        if each.name not in ("self", "validate_args")
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    try:
        return {name: getattr(part, _ATTRIBUTES.get(name, name)) for name in names}
    except AttributeError as error:
        raise ForeignError(type(part).__name__) from error


@record("numpyro/class", "name")
def numpyro_class(name: str) -> type:
    return _CLASSES[name]


@record("numpyro/object", "name arguments")
def numpyro_object(name: str, arguments: dict[str, Any]) -> Any:
    return _CLASSES[name](**arguments)


@record("prior/unsaved")
def unsaved_prior() -> None:
    raise BayesfoundError(
        "This needs a prior whose class is not one of NumPyro's own, and a saved fit holds no "
        "code. Fit the model again."
    )
