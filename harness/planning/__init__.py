"""What an experiment is, and what it plans its jobs from."""
