"""Models as fused groups, and where INT8 rounds them."""
