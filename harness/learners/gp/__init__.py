"""Learners that remember old tasks through a Gaussian process."""
