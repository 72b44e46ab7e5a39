"""Number formats, what a plan rounds, and Q/DQ models read and written."""
