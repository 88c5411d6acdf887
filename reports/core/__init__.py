"""The interfaces of sections and chapters, and the scoring and tables that they share."""
