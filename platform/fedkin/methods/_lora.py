"""The parts of a model with LoRA, by peft's names for them."""

from fedkin import Weights


def part(weights: Weights, *names: str) -> Weights:
    """Return the tensors of the layers whose name ends in one of these, such as `lora_A`."""
    return weights.only(key for key in weights if key.split(".")[-2] in names)


def renamed(weights: Weights, old: str, new: str) -> Weights:
    """Return the tensors of the layers named `old`, under the keys of their neighbours `new`."""
    tensors = {key.replace(f".{old}.", f".{new}."): x for key, x in part(weights, old).items()}
    return Weights(tensors, weights.layout)
