"""Checks of an estimator: that it conforms, that it leaks no example, and how far off it is."""
