"""The parts of a model with LoRA, by peft's names for them."""

from fedkin import Weights


def part(weights: Weights, *names: str) -> Weights:
    """The tensors of the layers with one of these last names, such as `lora_A`."""
    return weights.only(key for key in weights if key.split(".")[-2] in names)


def renamed(weights: Weights, old: str, new: str) -> Weights:
    """The tensors of the layers named `old`, under the names of their neighbours."""
    return Weights(
        {key.replace(f".{old}.", f".{new}."): x for key, x in part(weights, old).items()},
        weights.layout,
    )
