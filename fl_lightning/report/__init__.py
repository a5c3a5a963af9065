"""Figures and tables, of one run and of many."""
