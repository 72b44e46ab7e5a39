"""Frozen, typed results. Nothing here imports a heavy library."""
