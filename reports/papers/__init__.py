"""The papers' published numbers and claims."""
