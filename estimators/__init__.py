"""Estimators of function space distance (FSD), behind one interface.

    summary = fit("bgln-d", anchor, data)
    loss = task_loss + strength * summary(model)

`__init__.pyi` lists the names. They load on first use, so that `FsdError` does not import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
