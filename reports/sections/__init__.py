"""Each experiment's scores, tables and figures."""
