"""The data sets that fsdbench knows by name."""
