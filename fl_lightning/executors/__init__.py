"""How jobs reach sites."""
