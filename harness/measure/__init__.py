"""Estimators against the true FSD for given networks: `measure` and `baseline`."""
