"""FedPer: Arivazhagan, Aggarwal, Singh and Choudhary, 2019."""

from dataclasses import dataclass

from torch import nn

from fl_lightning.authoring import Method, UserError, suggestion
from fl_lightning.methods import roles
from fl_lightning.methods.personal.layers import tensor_names


@dataclass
class FedPer(Method):
    """Each client keeps its head local, and trains it together with the shared backbone.

    There is no global model, so only the clients' held-out data is scored. A client that was never sampled has the
    server's head. Methods that need a shared head or a global model, such as Refit, FedGen and FedFTG, are refused with
    it.

    Args:
        layers: The names of the submodules that make up the head. By default it is the trainer's `head`, or else the
            Linear layer whose output is the model's.
    """

    paper = "Arivazhagan et al., arXiv 2019"
    roles = (roles.KEEPS_HEAD,)

    layers: tuple[str, ...] | None = None

    def keep_local(self, model: nn.Module, head: nn.Module | None) -> list[str]:
        if self.layers is None:
            if head is None:
                raise UserError(
                    f"{type(self).__name__} cannot tell which layer is the head. Name it with the trainer's head=, "
                    "or name several with layers=."
                )
            return self._checked(model, [head])
        prefix = getattr(model, "export_prefix", "")
        known = {name.removeprefix(prefix): layer for name, layer in model.named_modules(remove_duplicate=False)}
        names = [self.layers] if isinstance(self.layers, str) else self.layers
        if unknown := [name for name in names if name not in known]:
            raise UserError(f"{self.name}.layers: the model has no {unknown[0]!r}.{suggestion(unknown[0], known)}")
        return self._checked(model, [known[name] for name in names])

    def _checked(self, model: nn.Module, head: list[nn.Module]) -> list[str]:
        if head and not any(parameter.requires_grad for layer in head for parameter in layer.parameters()):
            raise UserError(
                f"{type(self).__name__}'s head is frozen. Unfreeze it, or name the local layers with layers=."
            )
        return tensor_names(model, head)
