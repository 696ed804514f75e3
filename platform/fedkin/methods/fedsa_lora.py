"""FedSA-LoRA, which of each adapter's update BA averages only A."""

from dataclasses import dataclass

from fedkin import Federation, Weights
from fedkin.methods import _split
from fedkin.methods._lora import part


@dataclass(frozen=True)
class FedSALoRA(_split.Partly):
    """LoRA whose A is shared, while B and the head stay with each client."""

    paper = "Guo et al., 2025: Selective Aggregation for Low-Rank Adaptation in Federated Learning"
    family = "adapters"
    adapters = "plain"

    def start(self, fed: Federation) -> Weights:
        return part(fed.initial_weights(), "lora_A")
