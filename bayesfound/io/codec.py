"""A graph of objects as JSON and one vector for each type of number, and back.

Each object is a call of something `storable`, listed after its arguments and only once, so that
what was shared is shared again.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.tree_util import Partial

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import STORABLE, storable
from bayesfound.io import distributions, indexes


@storable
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
            case {"name": name}:
                return STORABLE[name]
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
        if "vector" in node:
            flat = vectors[node["vector"]][node["start"] :][: math.prod(node["shape"])]
            made.append(flat.astype(node["dtype"]).reshape(node["shape"], order=node["order"]))
            continue
        maker = STORABLE[node["call"]]
        made.append(maker(**{name: value(item) for name, item in node["with"].items()}))
        for name in getattr(maker, "kept", ()):
            vars(made[-1])[name] = value(node["kept"][name])
    return made[-1]


class _Encoder:
    def __init__(self, substitute: Callable[[Any], Any]) -> None:
        self.objects: list[Any] = []
        self.parts: dict[str, list[Array]] = {}
        self._substitute, self._lengths = substitute, dict[str, int]()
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
        if STORABLE.get(name := getattr(item, "__name__", "")) is item:
            return {"name": name}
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
                return self._call(partial_call, {"function": item.func, "arguments": item.args})
            except distributions.ForeignError:
                return self._object(Partial(distributions.unsaved_prior))
        node = self._call(*_recipe(item))
        if kept := getattr(type(item), "kept", ()):
            node["kept"] = {name: self.value(getattr(item, name)) for name in kept}
        return node

    def _call(self, maker: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"call": maker.__name__, "with": {k: self.value(v) for k, v in arguments.items()}}

    def _array(self, values: Array) -> dict[str, Any]:
        # The order decides how products round.
        order: Any = "F" if values.flags.f_contiguous and values.ndim > 1 else "C"
        vector = {"f": "float64", "b": "int8"}.get(values.dtype.kind, "int64")
        start = self._lengths.get(vector, 0)
        self.parts.setdefault(vector, []).append(values.ravel(order).astype(vector, copy=False))
        self._lengths[vector] = start + values.size
        layout = {"dtype": values.dtype.name, "shape": values.shape, "order": order}
        return {"vector": vector, "start": start, **layout}


def _recipe(item: Any) -> tuple[Any, Mapping[str, Any]]:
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
    if STORABLE.get(kind.__name__) is not kind:
        raise BayesfoundError(
            f"A fit that holds a {kind.__name__} cannot be saved. Use the package's own families, "
            "and name the fits of an average with text or numbers."
        )
    if hasattr(item, "stored"):
        return kind, item.stored()
    if isinstance(item, tuple):
        return kind, item._asdict()  # type: ignore[attr-defined]
    return kind, {f.name: getattr(item, f.name) for f in dataclasses.fields(item) if f.init}
