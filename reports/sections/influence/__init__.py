"""Self-influence, and finding wrong labels with it. Methods are compared across data sets."""
