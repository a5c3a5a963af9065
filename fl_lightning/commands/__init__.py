"""Commands that run several experiments."""
