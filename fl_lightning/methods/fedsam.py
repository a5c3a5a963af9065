"""FedSAM: Qu, Li, Duan, Liu, Tang and Lu, ICML 2022; Caldarola, Caputo and Ciccone, ECCV 2022."""

from dataclasses import dataclass

import torch

from fl_callbacks.maths.gradients import dense_gradient
from fl_common.isolation import Values
from fl_common.torch_internals import norm_of_all
from fl_lightning.authoring import AUTOMATIC_OPTIMISATION, Client, Method, check_range
from fl_lightning.methods import roles


@dataclass
class FedSAM(Method):
    """Sharpness-aware minimisation: a client steps from w with the gradient at w + rho * g / ‖g‖, on the same batch.

    Each step takes two forward and backward passes.

    - Differences: BatchNorm's statistics and logged values come from the first pass only.

    Args:
        rho: The distance from w at which the second gradient is taken.
    """

    paper = "Qu et al., ICML 2022; Caldarola et al., ECCV 2022"
    needs = (AUTOMATIC_OPTIMISATION,)
    order = roles.BEFORE_CLIENT_RULES  # its second pass replaces the gradients, so corrections come after it

    rho: float = 0.1

    def __post_init__(self) -> None:
        check_range("fedsam.rho", self.rho)

    @torch.no_grad()
    def adjust_gradients(self, client: Client) -> None:
        if not self.rho:
            return
        gradients = {p: gradient for p in client.model.parameters() if (gradient := dense_gradient(p)) is not None}
        length = norm_of_all(list(gradients.values()))
        factor = torch.where(length > 0, self.rho / length, 0)
        start = Values(gradients)  # to subtract the offset again would change the last bits
        for parameter, gradient in gradients.items():
            parameter.add_(gradient * factor)
        client.recompute_gradients()
        start.restore()
