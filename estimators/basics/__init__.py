"""What every other part builds on: errors, registries, options, seeds and files."""
