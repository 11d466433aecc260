"""Rules of the design that the import check cannot see."""

import ast
import inspect
from pathlib import Path

import bayesfound as bf
from bayesfound.families.base import Family
from bayesfound.terms.base import Component

PACKAGE = Path(bf.__file__).parent


def descendants(kind):
    return {kind.__name__}.union(*map(descendants, kind.__subclasses__()))


def test_no_code_tests_for_a_term_or_family_outside_its_folder():
    names, found = descendants(Component) | descendants(Family), []
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name in ("terms", "families"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            is_test = isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
            tested = node.args[1] if is_test else getattr(node, "cls", ast.Pass())
            if names.intersection(
                each.id for each in ast.walk(tested) if isinstance(each, ast.Name)
            ):
                found.append(f"{path.name}:{node.lineno}")

    assert found == []


def test_the_docs_show_every_public_member_of_a_model_and_its_fits(line):
    docs = "".join(path.read_text() for path in (Path(__file__).parents[2] / "docs").glob("*.md"))
    model = bf.Model("y ~ x", line)
    names = {name for each in (model, model.map(), model.sample(seed=0)) for name in dir(each)}

    assert [x for x in names if x[0] != "_" and f"`{x}" not in docs and f".{x}" not in docs] == []


def test_plots_are_attached_as_methods(line):
    assert "terms" in inspect.signature(bf.Model("y ~ x", line).map().plot).parameters
