"""What the papers published: their numbers, their settings and the order of their tables."""
