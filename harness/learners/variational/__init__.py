"""Learners that keep a mean and a variance for each weight."""
