"""Loading and running rules, and the gate."""
