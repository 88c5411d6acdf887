"""Glue for other libraries. Each module imports its library, so none is imported unasked."""
