"""The user's architecture, named as `FILE.py:FACTORY`."""

import ast
import hashlib
import re
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import nn

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.precision import full_precision
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.networks.running import unwrapped
from fsdbench.harness.identity.builds import MODEL_MODULE
from fsdbench.harness.identity.code import Code


@dataclass(frozen=True)
class _Loaded:
    module: types.ModuleType
    dtype: torch.dtype
    """torch's default once the file has run. It may have set its own."""


_loaded: dict["ModelFactory", _Loaded] = {}
_handed_out: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()


@dataclass(frozen=True)
class ModelFactory:
    """A class or function in a file. It is imported again in any process that builds from it."""

    call: str
    """The factory's name, with any literal arguments: `Net` or `Net(width=64)`."""
    code: Code
    # Where the files lie has no bearing on the numbers, and so stays out of job keys.
    path: Path = field(compare=False)
    working_folder: Path = field(compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Imports the file, so that a fault in it shows before any work is done."""
        match = re.fullmatch(r"(.+?\.py):(.+)", text)
        if match is None:
            raise FsdError(
                "Name the model as FILE.py:FACTORY, such as model.py:Net, where the factory is a "
                f"class or function that gives the network; got {text!r}."
            )
        path, call = Path(match[1]).expanduser(), match[2].strip()
        if not path.is_file():
            raise FsdError(f"There is no model file {path}.")
        name, _, _ = _parse_call(call)
        loaded = _import(path.resolve(), Path.cwd())
        _find(loaded.module, name, path)
        factory = cls(call, Code.of_modules(loaded.module.__name__), path.resolve(), Path.cwd())
        _loaded[factory] = loaded
        return factory

    @property
    def name(self) -> str:
        return f"{self.path.name}:{self.call}"

    @property
    def source(self) -> str:
        """A hash of the file and of the user's other files that it imports."""
        return self.code.identity

    def build(self) -> nn.Module:
        """A new network, initialized from the global random state."""
        if self not in _loaded:
            _loaded[self] = _import(self.path, self.working_folder)
        name, arguments, keywords = _parse_call(self.call)
        factory = _find(_loaded[self].module, name, self.path)
        try:
            with _as_script(self.path, self.working_folder):
                torch.set_default_dtype(_loaded[self].dtype)
                network = factory(*arguments, **keywords)
        except (Exception, SystemExit) as error:
            message = f"{self.name} failed: {describe(error)}."
            if isinstance(error, TypeError) and "required" in str(error):
                message += f" Give arguments as '{self.path.name}:{name}(key=value)'."
            raise FsdError(message) from error
        if not isinstance(network, nn.Module):
            raise FsdError(f"{self.name} gave a {type(network).__name__}, not a torch.nn.Module.")
        # Two networks with the same weights would always be at distance zero.
        for key, parameter in network.named_parameters():
            if id(parameter) in _handed_out:
                raise FsdError(
                    f"{self.name} gives the same {key!r} on every call. "
                    "Create all layers inside the factory."
                )
        _handed_out.update({id(parameter): parameter for parameter in network.parameters()})
        return _unwrapped(network)


def _unwrapped(module: nn.Module) -> nn.Module:
    """The same function with no wrapper at any depth, since estimators cannot enter them."""
    if type(module := unwrapped(module)) is nn.DataParallel:
        return _unwrapped(module.module)
    for name, child in list(module._modules.items()):
        if child is not None and (inner := _unwrapped(child)) is not child:
            setattr(module, name, inner)
    return module


def _parse_call(text: str) -> tuple[str, list[Any], dict[str, Any]]:
    try:
        node = ast.parse(text, mode="eval").body
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        name = ast.unparse(call.func)
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(name)
        keywords = {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
        return name, [ast.literal_eval(argument) for argument in call.args], keywords
    except (SyntaxError, ValueError, TypeError) as error:
        raise FsdError(
            f"The factory must be a name, with literal arguments if any: Net or Net(width=64). "
            f"Got {text!r}."
        ) from error


def _find(module: types.ModuleType, name: str, path: Path) -> Any:
    found: object = module
    for part in name.split("."):
        if not hasattr(found, part):
            factories = [
                key
                for key, value in vars(module).items()
                if callable(value) and getattr(value, "__module__", None) == module.__name__
            ]
            raise FsdError(f"{path}: {FsdError.unknown('factory', name, factories)}")
        found = getattr(found, part)
    if isinstance(found, nn.Module) or not callable(found):
        raise FsdError(
            f"{name} in {path} is a {type(found).__name__} object. "
            "Name a class or function that makes a new network."
        )
    return found


def _import(path: Path, working_folder: Path) -> _Loaded:
    package = path.parent.relative_to(_root(path)).parts
    module_name = MODEL_MODULE + hashlib.sha256(bytes(path)).hexdigest()[:12]
    module = types.ModuleType(".".join([*package, module_name]))
    module.__file__, module.__package__ = str(path), ".".join(package)
    sys.modules[module.__name__] = module
    try:
        # A seed set at the top of the file must not decide the first network's weights.
        with _as_script(path, working_folder), private_randomness(0):
            # Compiled from the source, as cached bytecode misses an edit within the same second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
            return _Loaded(module, torch.get_default_dtype())
    except (Exception, SystemExit) as error:
        message = f"The model file {path} failed to import: {describe(error)}."
        if isinstance(error, SystemExit):
            message += ' Put its script under `if __name__ == "__main__":`.'
        raise FsdError(message) from error


def _root(path: Path) -> Path:
    """The folder above the package that the file is in, or else the file's folder."""
    return next(
        folder
        for folder in path.parents
        if not (folder.name.isidentifier() and (folder / "__init__.py").is_file())
    )


@contextmanager
def _as_script(path: Path, working_folder: Path) -> Iterator[None]:
    """The user's code finds its neighbours first, sees no flags of ours, and prints to stderr.

    Afterwards its folders stay last on the path, for imports inside `forward`. What it did to
    torch's global settings is undone.
    """
    folders = [str(folder) for folder in (_root(path), path.parent, working_folder)]
    sys.path += [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    arguments, dtype, gradients = sys.argv, torch.get_default_dtype(), torch.is_grad_enabled()
    sys.argv = [str(path)]
    sys.path.insert(0, folders[0])
    try:
        with redirect_stdout(sys.stderr), full_precision():
            yield
    finally:
        sys.path.remove(folders[0])
        sys.argv = arguments
        torch.set_default_dtype(dtype)
        torch.set_grad_enabled(gradients)
