"""Self-influence from a summary, and its solver."""
