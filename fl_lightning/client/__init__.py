"""A client's turn, evaluation and features: the work that is done with the module."""
