"""The benchmark: networks, training, experiments, the job store and the command line.

The names in `__init__.pyi` load on first use, so that the command line starts without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
