"""Learning task after task. Its methods are compared across data sets."""
