"""The experiments that remove training examples."""
