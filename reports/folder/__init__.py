"""A result folder's format, and reading it."""
