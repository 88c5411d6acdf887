"""Scores, figures and the page, drawn from a result folder's tables. Needs no torch.

The names in `__init__.pyi` load on first use, so that the command line starts without pandas.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
