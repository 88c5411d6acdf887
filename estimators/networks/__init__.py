"""Copying, running and checking the caller's networks, without changing them."""
