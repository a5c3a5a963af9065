"""Power-of-choice: Cho, Wang and Joshi, AISTATS 2022."""

from dataclasses import dataclass

import torch

from fl_lightning.authoring import Client, Method, Plan, Reply, Server, UserError, check_count


@dataclass
class PowerOfChoice(Method):
    """Draws candidates in proportion to their size, and trains those on whose data the global model's loss is highest.

    - Extra traffic: the model down to each candidate, and one number up.

    Args:
        candidates: The number of candidates in a round. By default it is twice `clients_per_round`.
    """

    paper = "Cho et al., AISTATS 2022"
    weighting = "uniform"

    candidates: int | None = None

    def arrange(self, plan: Plan) -> Plan:
        if self.candidates is not None:
            check_count("powerofchoice.candidates", self.candidates, plan.clients_per_round)
        return plan

    def draw_cohort(self, server: Server, clients: list[int]) -> list[int]:
        cohort, sizes = server.plan.clients_per_round, torch.tensor([float(server.sizes[own]) for own in clients])
        count = min(self.candidates or 2 * cohort, len(clients))
        if not count:
            return []
        drawn = [clients[position] for position in torch.multinomial(sizes, count).tolist()]
        losses = {visit.client: float(visit.sent["loss"]) for visit in server.survey(clients=drawn).visits}
        # Of equal losses, the one that was drawn first.
        return sorted((client for client in drawn if client in losses), key=lambda client: -losses[client])[:cohort]

    def survey(self, client: Client) -> Reply:
        if (loss := client.task_loss()) is None:
            raise UserError("PowerOfChoice needs the clients' loss, and training_step gave none.")
        return Reply(individual={"loss": torch.tensor(loss, dtype=torch.float64)})
