"""The text of a model's answer, as explanations and reports show it."""

from collections.abc import Sequence

from intervene.architectures.network import Network
from intervene.data.labels import class_names


def answer_text(network: Network, outputs: Sequence[int]) -> str:
    """The text of some tokens, or the name of a class. Outputs that have neither are numbers."""
    architecture, tokenizer = network.architecture, network.collator.tokenizer
    if architecture.language_head is None and not architecture.is_masked_lm:
        return class_names(network).get(outputs[0], str(outputs[0]))
    if tokenizer is None:
        return " ".join(map(str, outputs))
    return str(tokenizer.decode(list(outputs)))
