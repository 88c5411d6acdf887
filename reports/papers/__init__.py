"""What the papers published: their benchmarks, their numbers and their settings."""
