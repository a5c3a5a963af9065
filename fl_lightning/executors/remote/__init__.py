"""Sites in other processes, to which only bytes travel."""
