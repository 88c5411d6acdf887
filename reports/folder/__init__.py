"""A result folder: its format, reading it, and which of its files are ours to replace."""
