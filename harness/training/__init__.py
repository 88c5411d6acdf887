"""The training loop, its losses, and the anchor that it trains."""
