"""The experiments that learn tasks in turn, and their search for strengths."""
