"""What estimators keep of the data: examples, classes and moments."""
