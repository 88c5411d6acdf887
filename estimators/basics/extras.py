"""Libraries that only the extra `pretrained` installs."""

from importlib import import_module
from typing import Any

from fsdbench.estimators.basics.errors import FsdError


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise FsdError(
            f"Pretrained models need {name}. Install the extra: pip install '.[pretrained]'"
        ) from error
