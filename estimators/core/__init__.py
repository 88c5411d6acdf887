"""What an estimator is, and how it is found, fitted, called, saved and checked."""
