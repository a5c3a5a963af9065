"""FedAvg: McMahan, Moore, Ramage, Hampson and Agüera y Arcas, AISTATS 2017."""

from fl_lightning.authoring import Method


class FedAvg(Method):
    """Clients train locally, and the server takes the weighted mean of their updates.

    This is what the trainer does when it is given no method.
    """

    paper = "McMahan et al., AISTATS 2017"
