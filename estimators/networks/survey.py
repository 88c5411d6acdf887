"""One walk over a model's modules, from which all the checks of a call read."""

import torch
from torch import nn

from fsdbench.estimators.networks.handling import placement
from fsdbench.estimators.networks.settings import Settings, settings_of


class Survey:
    """It holds for one call only, since the model may change afterwards."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._named = list(model.named_modules())
        self.modules = [module for _, module in self._named]
        self.layout = [
            (layer, name, id(parameter), parameter.shape, parameter.dtype, parameter.device)
            for layer, module in self._named
            for name, parameter in module._parameters.items()
            if parameter is not None
        ]
        """While it stays the same, a model that was comparable with an anchor still is."""
        self._settings: Settings | None = None

    @property
    def placement(self) -> tuple[torch.dtype, torch.device]:
        for *_, dtype, device in self.layout:
            if dtype.is_floating_point:
                return dtype, device
        return placement(self.model)

    @property
    def settings(self) -> Settings:
        if self._settings is None:
            self._settings = settings_of(self._named)
        return self._settings
