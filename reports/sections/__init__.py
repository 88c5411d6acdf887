"""Each experiment's raw tables, scores, tables and figures. See `core.section.Section`."""
