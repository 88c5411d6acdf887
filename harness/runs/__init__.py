"""A run from start to end: check the request, plan, execute, and record the results."""
