"""Running candidates against the float reference."""
