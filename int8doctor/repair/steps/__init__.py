"""The steps of `fix`. Each is a function from the best trial so far to better ones."""
