"""The Gauss-Newton matrix, layer by layer, for the estimators that approximate it."""
