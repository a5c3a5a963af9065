"""Simulation: the sites are shared out among Fabric's workers, whose sums are exact."""
