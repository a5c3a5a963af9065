"""FedAvg: McMahan, Moore, Ramage, Hampson and Agüera y Arcas, AISTATS 2017."""

from fl_lightning.authoring import Method


class FedAvg(Method):
    """Local SGD, then the weighted mean. It is what the trainer does with no hooks at all."""

    paper = "McMahan et al., AISTATS 2017"
