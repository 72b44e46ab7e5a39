"""What each result says, in order. The terminal, Markdown and HTML lay out the same outline."""
