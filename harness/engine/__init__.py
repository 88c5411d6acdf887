"""Jobs, the store of their results, and the places where they run."""
