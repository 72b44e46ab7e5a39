"""What each target can do, and how to build for it."""
