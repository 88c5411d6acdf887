"""The training loop, the anchor that it trains, and the true FSD from that anchor."""
