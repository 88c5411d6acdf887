"""Hashes of code: disposable ones for the cache, and lasting ones for results."""
