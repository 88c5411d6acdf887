"""`fsdbench check`: whether an estimator conforms, and whether it leaks an example."""
