"""Format 1, which named classes and their arguments, as the records of format 2.

It works on the file's plain values, and knows no class of the package.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.io.codec import array_of

type Node = dict[str, Any]

_KINDS = {
    "Average": "fit/average",
    "Bernoulli": "family/bernoulli",
    "Beta": "family/beta",
    "Binomial": "family/binomial",
    "Call": "expression/call",
    "Categorical": "family/categorical",
    "Column": "expression/column",
    "ColumnType": "table/column_type",
    "Constant": "expression/constant",
    "Design": "design",
    "Draws": "draws",
    "Encoding": "encoding",
    "Flexible": "run/nonlinear",
    "Gamma": "family/gamma",
    "Gaussian": "family/gaussian",
    "Grouping": "term/group",
    "Half": "prior/half",
    "Hinge": "family/hinge",
    "Horseshoe": "sparsity/horseshoe",
    "Jeffreys": "prior/jeffreys",
    "Laplace": "family/laplace",
    "Lasso": "sparsity/lasso",
    "Layout": "layout",
    "Levels": "levels",
    "Linear": "term/linear",
    "LocalFit": "fit/local",
    "MapFit": "fit/map",
    "Margin": "margin",
    "Mixing": "mixing",
    "Mode": "mode",
    "NegativeBinomial": "family/negative_binomial",
    "Neighbours": "fit/neighbours",
    "Network": "term/nn",
    "Penalised": "layout/penalised",
    "Poisson": "family/poisson",
    "Pooled": "run/indexed",
    "Posterior": "fit/posterior",
    "Predictor": "predictor",
    "Prior": "prior",
    "PriorDraws": "fit/prior",
    "Process": "term/gp",
    "Quantile": "family/quantile",
    "RadialBasis": "term/rbf",
    "Response": "response",
    "Sample": "points",
    "Scale": "hyperparameter",
    "Shrunk": "run/penalised",
    "Shrunken": "term/shrunken",
    "Smooth": "term/s",
    "Space": "input_space",
    "Spec": "model",
    "SplineBasis": "basis/spline",
    "StudentT": "family/student_t",
    "Survey": "width_profile",
    "SymmetricBeta": "prior/symmetric_beta",
    "Table": "table",
    "Tensor": "term/te",
    "TensorBasis": "basis/tensor",
    "Unpenalised": "layout/unpenalised",
    "Unvalidated": "prior/numpyro",
    "Withheld": "table/withheld",
    "above_zero": "prior/above_zero",
    "as_given": "prior/given",
    "categorical": "table/categorical",
    "date_index": "index/date",
    "flat_index": "index/flat",
    "flat_positive": "prior/flat_positive",
    "nested_index": "index/nested",
    "numpyro_class": "numpyro/class",
    "numpyro_object": "numpyro/object",
    "partial_call": "partial",
    "range_index": "index/range",
    "slab_prior": "prior/slab",
    "standard_half_t": "prior/half_t",
    "unsaved_prior": "prior/unsaved",
    "zoned_index": "index/zoned",
}
_FIELDS = {
    "_edf": "edf",
    "flexible": "nonlinear",
    "pooled": "indexed",
    "scale": "width_place",
    "scales": "hyperparameters",
    "shrunk": "penalised",
    "spec": "model",
    "surveys": "width_profiles",
}


def as_format_2(
    objects: list[Node], vectors: Mapping[str, Array]
) -> tuple[list[Any], dict[str, Array]]:
    """Each object keeps its place in the list, so references stay as they are."""
    vectors = dict(vectors)

    def arguments(reference: Node) -> Node:
        return objects[reference["object"]]["with"]

    def stored(values: Array) -> Node:
        vectors[name := f"converted {len(vectors)}"] = values.ravel()
        return {"vector": name, "start": 0, "dtype": "float64", "shape": values.shape, "order": "C"}

    def covariance(loadings: Array, model: Node) -> Node:
        """Of p × (r + q) loadings, each of G levels had its own copy of the last q columns."""
        runs = [arguments(arguments(each)["run"]) for each in model["pooled"]["tuple"]]
        levels = max(runs, key=lambda run: run["start"])["levels"] if runs else 0
        effects = (len(loadings) - loadings.shape[1]) // (levels - 1)
        shared, own = np.hsplit(loadings, [-effects])
        inverse = own[shared.shape[1] :].reshape(effects, levels, effects).transpose(2, 0, 1)
        tail = _record("factor/blocks", inverse=stored(inverse), log_determinant=0.0)
        return _record("covariance", shared=stored(shared), tail=tail, count=effects * levels)

    def converted(node: Node) -> Node | None:
        if "call" not in node:
            return node
        name, fields = node["call"], dict(node["with"])
        if name == "Correlated":  # Now a part of the run that held it.
            return None
        if name == "Design":
            fields["indexed"] = fields.pop("groups")
            del fields["arities"]
        elif name == "Scale" and fields["kind"] == "cor":
            fields |= {"typical": 0.0, "support": {"tuple": [-1.0, 1.0]}}
        elif name == "Pooled":
            term, run = arguments(fields["term"]), arguments(fields.pop("run"))
            effects, first = run["effects"], run["first_scale"]
            count = effects + term["correlated"] * math.comb(effects, 2)
            fields["term"] = _record("term/group", **term, centres=fields.pop("centres"))
            fields["latent"] = {
                "slice": [run["start"], run["start"] + effects * run["levels"], None]
            }
            fields["scales"] = {"tuple": list(range(first, first + count))}
        elif name == "Mode":
            found = fields.pop("loadings")
            loadings = found and array_of(objects[found["object"]], vectors)
            fields["covariance"] = found and covariance(loadings, arguments(fields["spec"]))
        return _record(_KINDS[name], **_renamed(fields)) | {
            "derived": _renamed(node.get("kept", {}))
        }

    return [converted(node) for node in objects], vectors


def _record(kind: str, /, **fields: Any) -> Node:
    return {"record": kind, "fields": fields}


def _renamed(fields: Node) -> Node:
    return {_FIELDS.get(name, name): _with_kinds(value) for name, value in fields.items()}


def _with_kinds(value: Any) -> Any:
    """A function or a class was given by its name."""
    match value:
        case {"name": name, **rest} if not rest:
            return {"kind": _KINDS[name]}
        case {"tuple": items}:
            return {"tuple": [_with_kinds(item) for item in items]}
    return value
