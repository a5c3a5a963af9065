"""One client: its data, its state, its local training and its evaluation."""
