import inspect
from importlib import import_module

from public_interface import exported


def test_public_functions_document_their_arguments():
    learners = import_module("fsdbench.harness.learners")
    members = {f"Learner.{name}": value for name, value in vars(learners.Learner).items()}
    functions = exported() | members | {"register_learner": learners.register_learner}
    undocumented = [
        f"{name}({argument})"
        for name, function in functions.items()
        if inspect.isfunction(function) and "._" not in name.removesuffix(".__call__")
        for argument in inspect.signature(function).parameters
        if argument != "self" and f"{argument}:" not in (inspect.getdoc(function) or "")
    ]
    assert undocumented == []
