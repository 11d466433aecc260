"""A graph of objects as JSON and one vector for each type of number, and back.

Each record or array is listed once, after those that it holds, so what was shared is shared again.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.tree_util import Partial

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import SCHEMAS, record
from bayesfound.io import distributions, indexes


@record("partial", "function arguments")
def partial_call(function: Any, arguments: tuple[Any, ...]) -> Partial:
    return Partial(function, *arguments)


def encode(root: object, substitute: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Array]]:
    """Return the objects, the root last, and the vectors. Each object goes through `substitute`."""
    encoder = _Encoder(substitute)
    encoder.value(root)
    return encoder.objects, {name: np.concatenate(parts) for name, parts in encoder.parts.items()}


def decode(objects: list[Any], vectors: Mapping[str, Array]) -> Any:
    made: list[Any] = []

    def value(node: Any) -> Any:
        match node:
            case {"object": int(place)}:
                return made[place]
            case {"vector": _}:
                return array_of(node, vectors)
            case {"record": kind, "fields": fields}:
                schema = SCHEMAS[kind]
                item = schema.make(**{schema.fields[k]: value(v) for k, v in fields.items()})
                for name, attribute in schema.derived.items():
                    vars(item)[attribute] = value(node["derived"][name])
                return item
            case {"kind": kind}:
                return SCHEMAS[kind].make
            case {"float": text}:
                return float(text)
            case {"scalar": dtype, "value": number}:
                return np.dtype(dtype).type(value(number))
            case {"tuple": items}:
                return tuple(map(value, items))
            case {"slice": ends}:
                return slice(*map(value, ends))
            case {"dict": pairs}:
                return {value(key): value(item) for key, item in pairs}
            case list():
                return [value(item) for item in node]
        return node

    for node in objects:
        made.append(value(node))
    return made[-1]


def array_of(node: Mapping[str, Any], vectors: Mapping[str, Array]) -> Array:
    flat = vectors[node["vector"]][node["start"] :][: math.prod(node["shape"])]
    return flat.astype(node["dtype"]).reshape(node["shape"], order=node["order"])


class _Encoder:
    def __init__(self, substitute: Callable[[Any], Any]) -> None:
        self.objects: list[Any] = []
        self.parts: dict[str, list[Array]] = {}
        self._substitute, self._lengths = substitute, dict[str, int]()
        self._schemas = {id(schema.make): schema for schema in SCHEMAS.values()}
        # Holding each object keeps its id from being used again.
        self._seen: dict[int, tuple[object, int]] = {}

    def value(self, item: Any) -> Any:
        if isinstance(item, np.number):  # Unlike Python's numbers, they can be divided by zero.
            return {"scalar": item.dtype.name, "value": self.value(item.item())}
        if isinstance(item, np.bool_ | np.str_):
            return item.item()
        if isinstance(item, float) and not math.isfinite(item):
            return {"float": repr(item)}
        if isinstance(item, str | int | float | None):
            return item
        if isinstance(item, list):
            return [self.value(each) for each in item]
        if type(item) is tuple:
            return {"tuple": self.value(list(item))}
        if isinstance(item, slice):
            return {"slice": self.value([item.start, item.stop, item.step])}
        if isinstance(item, Mapping):
            return {"dict": [self.value(list(pair)) for pair in item.items()]}
        if id(item) in self._schemas:
            return {"kind": self._schemas[id(item)].kind}
        if id(item) not in self._seen:
            node = self._object(self._substitute(item))
            self._seen[id(item)] = item, len(self.objects)
            self.objects.append(node)
        return {"object": self._seen[id(item)][1]}

    def _object(self, item: Any) -> dict[str, Any]:
        if isinstance(item, np.ndarray | jax.Array):
            return self._array(np.asarray(item))
        if isinstance(item, Partial):
            try:
                return self._record(partial_call, {"function": item.func, "arguments": item.args})
            except distributions.ForeignError:
                return self._object(Partial(distributions.unsaved_prior))
        if hasattr(type(item), "_record"):
            return self._record(*item._record())
        if not (schema := self._schemas.get(id(type(item)))):
            return self._record(*_of_a_library(item))
        if hasattr(item, "_stored"):
            node = self._record(schema.make, item._stored())
        else:
            node = self._record(
                schema.make, {own: getattr(item, own) for own in schema.fields.values()}
            )
        derived = {name: self.value(getattr(item, own)) for name, own in schema.derived.items()}
        return node | {"derived": derived} if derived else node

    def _record(self, make: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
        schema = self._schemas[id(make)]
        fields = {name: self.value(arguments[own]) for name, own in schema.fields.items()}
        return {"record": schema.kind, "fields": fields}

    def _array(self, values: Array) -> dict[str, Any]:
        # The order decides how products round.
        order: Any = "F" if values.flags.f_contiguous and values.ndim > 1 else "C"
        vector = {"f": "float64", "b": "int8"}.get(values.dtype.kind, "int64")
        start = self._lengths.get(vector, 0)
        self.parts.setdefault(vector, []).append(values.ravel(order).astype(vector, copy=False))
        self._lengths[vector] = start + values.size
        layout = {"dtype": values.dtype.name, "shape": values.shape, "order": order}
        return {"vector": vector, "start": start, **layout}


def _of_a_library(item: Any) -> tuple[Any, Mapping[str, Any]]:
    """Return the function that makes a pandas or NumPyro object, and its arguments."""
    kind = type(item)
    if isinstance(item, pd.Index):
        return indexes.describe_index(item)
    if isinstance(item, pd.Categorical):
        return indexes.categorical, {"codes": item.codes, "categories": item.categories}
    if isinstance(item, type):
        return distributions.numpyro_class, {"name": distributions.name_of(item)}
    if isinstance(item, distributions.KINDS):
        name = distributions.name_of(kind)
        arguments = distributions.arguments_of(item)
        return distributions.numpyro_object, {"name": name, "arguments": arguments}
    raise BayesfoundError(
        f"A fit that holds a {kind.__name__} cannot be saved. Use the package's own families, "
        "and name the fits of an average with text or numbers."
    )
