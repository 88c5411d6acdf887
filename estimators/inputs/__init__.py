"""The caller's data as a stream of batches, and the parts of them that a network takes."""
