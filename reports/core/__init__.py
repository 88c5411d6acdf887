"""The interfaces of sections and chapters, and what they all use."""
