"""Reading users' files as data."""
