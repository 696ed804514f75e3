"""FFA-LoRA, which freezes A of each adapter's update BA, and trains and averages B and the head."""

from dataclasses import dataclass

from fedkin import Client, Federation, Predictor, Scores, Weights
from fedkin.methods._lora import part
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FFALoRA(FedAvg):
    """LoRA whose A stays at one shared random draw, so that averaging B averages the updates."""

    paper = "Sun et al., 2024: Improving LoRA in Privacy-preserving Federated Learning"
    family = "adapters"
    adapters = "plain"

    def start(self, fed: Federation) -> Weights:
        initial = fed.initial_weights()
        return initial.without(part(initial, "lora_A"))

    async def update(self, client: Client, shared: Weights) -> None:
        result = await client.train(client.initial | shared, frozen=client.initial.without(shared))
        client.send(result.weights.only(shared))

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(self.personal, shared, shared_model=fed.initial_weights() | shared)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(client.initial | shared)
