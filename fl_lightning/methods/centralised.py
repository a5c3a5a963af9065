"""Training on the pooled data: the upper bound in comparison tables."""

import logging
from dataclasses import replace

from fl_lightning.authoring import Clients, Method, Plan, Shard, UserError
from fl_lightning.methods import roles

log = logging.getLogger("fl_lightning")


class Centralised(Method):
    """Trains on the pooled data of all clients, as an upper bound for comparisons.

    A round is `local_epochs` passes over the data, or as many steps as a whole cohort would take. The optimiser
    restarts in each round, unless `local_state` is "keep". Traffic is counted as 0.
    """

    paper = "(no federation)"
    roles = (roles.POOLS_DATA,)

    def arrange(self, plan: Plan) -> Plan:
        size = max(info.batch_size(plan.batch_size) for info in plan.clients if info.samples)
        if any(info.loader_batches is not None for info in plan.clients):
            log.info(f"Centralised shuffles the pooled samples into batches of {size}, and uses no sampler.")
        return replace(
            plan,
            batch_size=size,
            clients_per_round=1,
            local_steps=plan.local_steps and plan.local_steps * plan.clients_per_round,
            client_dropout=0.0,
            has_traffic=False,
        )

    def simulate(self, plan: Plan, clients: Clients) -> Clients:
        if clients.weights:
            raise UserError("Centralised pools the samples, so ClientData's weight would have no effect.")
        validation = list(clients.validation.values())
        if not all(shard.is_complete for shard in clients.train):
            raise UserError(
                "Centralised cannot pool a client that has several loaders, or whose sampler draws different samples "
                "in each epoch. Give each client one loader, and list all that its sampler can draw in the sampler's "
                "attribute `indices`."
            )
        can_pool = validation and all(shard.is_complete for shard in validation)
        pooled_validation = {0: Shard.union(validation)} if can_pool else {}
        return replace(clients, train=[Shard.union(clients.train)], validation=pooled_validation)
