"""The papers' claims, checked against a folder's scores."""
