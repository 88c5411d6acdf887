"""Turning tables and figures into text, files and the page."""
