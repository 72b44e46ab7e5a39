"""Scale files: read, written and compared."""
