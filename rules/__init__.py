"""The built-in rules, one to a file. Files that begin with an underscore hold what several share."""
