"""FedEx-LoRA: Singhal, Ponkshe and Vepakomma, ACL 2025."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from fl_lightning.authoring import ADAPTERS, GLOBAL_MODEL, Display, Method, Server, Upload, UserError, uses
from fl_lightning.methods import roles


class FedExLoRA(Method):
    """Averages LoRA adapters exactly, by adding mean(BA) - mean(B) mean(A) to the frozen base weights.

    The adapters must be on float32 Linear layers that are not tied. Since the base changes, a run's `adapter/` folder
    no longer holds the whole result; `model.safetensors` has the changed base.

    - Extra traffic: each changed base matrix, down.
    - Differences: clients count by their aggregation weights.
    """

    paper = "Singhal et al., ACL 2025"
    display = Display(name="FedEx-LoRA")
    needs = (ADAPTERS, GLOBAL_MODEL)
    order = roles.MIXING

    def conflict_with(self, other: Method) -> str | None:
        is_a_mean = not (uses(other, "aggregate") or uses(other, "combine_uploads"))
        return (
            None
            if is_a_mean
            else f"FedExLoRA corrects the mean of the adapters, and {type(other).__name__} changes that mean"
        )

    def setup(self, server: Server) -> None:
        self._layers: dict[str, Any] = {
            name: layer for name, layer in server.model.named_modules() if hasattr(layer, "lora_A")
        }
        self._names = {parameter: name for name, parameter in server.model.named_parameters()}
        holders = Counter(own for layer in server.model.modules() for own in layer.parameters(recurse=False))
        for name, layer in self._layers.items():
            base, adapters = layer.get_base_layer().weight, list(layer.lora_A)
            if holders[base] > 1:
                raise UserError(f"FedExLoRA adds to the matrix of {name}, which another layer shares. Untie them.")
            is_plain = len(adapters) == 1 and not layer.use_dora[adapters[0]] and base.ndim == 2
            if not is_plain or base.requires_grad or base.dtype not in (torch.float32, torch.float64):
                raise UserError(
                    "FedExLoRA needs exactly one LoRA adapter, without DoRA, on a frozen float32 Linear layer. The "
                    f"layer {name} does not meet this."
                )
            if not all(own[adapters[0]].weight.requires_grad for own in (layer.lora_A, layer.lora_B)):
                raise UserError(f"{name} trains only one of A and B, so its mean is exact without FedExLoRA.")

    def revise_uploads(self, server: Server, uploads: list[Upload]) -> None:
        """The residual is s sum p (B - mean B)(A - mean A), for which the changes of A and B are enough."""
        changes = [server.by_name(upload.change.update) for upload in uploads if upload.change]
        shares = torch.tensor([visit.weight for visit in server.visits], dtype=torch.float64)
        self._residuals: dict[str, Tensor] = {}
        for name, layer in self._layers.items():
            (adapter,) = layer.lora_A
            factors = (self._names[own[adapter].weight] for own in (layer.lora_A, layer.lora_B))
            a, b = (torch.stack([own[factor] for own in changes]) for factor in factors)
            a, b = (own.double() - torch.einsum("k,kij->ij", shares, own.double()) for own in (a, b))
            residual = layer.scaling[adapter] * torch.einsum("k,kor,kri->oi", shares, b, a)
            self._residuals[name] = residual.T if layer.fan_in_fan_out else residual

    @torch.no_grad()
    def refine(self, server: Server) -> None:
        for name, residual in self._residuals.items():
            base = self._layers[name].get_base_layer().weight
            base += residual.to(base)
        server.log("residual", float(torch.stack([own.norm() for own in self._residuals.values()]).norm()))
