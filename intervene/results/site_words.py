"""What a sentence calls a site."""

from typing import Any

from intervene.architectures.grid import label_of
from intervene.data.differences import AFTER_DIFFERENCE, DIFFERENCE
from intervene.inputs.images.regions import IMAGE
from intervene.sites import ModuleSite, Site
from intervene.utils.indexing import Ends, New

COMPONENT_WORDS = {
    "embedding_output": "the embeddings",
    "connector_output": "the connector's output",
    "block_input": "the input",
    "block_middle": "the middle",
    "block_output": "the output",
    "attention_input": "the attention's input",
    "attention_output": "the attention's output",
    "attention_weights": "the attention's weights",
    "query_output": "the queries",
    "key_output": "the keys",
    "value_output": "the values",
    "head_output": "the heads' output",
    "mixer_input": "the mixer's input",
    "mixer_output": "the mixer's output",
    "mlp_input": "the MLP's input",
    "mlp_activation": "the MLP's neurons",
    "mlp_output": "the MLP's output",
    "mlp_input->mlp_output": "the MLP",
}
_TOKENS = {
    -1: "the last token",
    0: "the first token",
    IMAGE: "the image's tokens",
    f"{DIFFERENCE}:first": "the first token that differs",
    f"{DIFFERENCE}:last": "the last token that differs",
    AFTER_DIFFERENCE: "the token after those that differ",
}


def site_in_words(site: Site) -> str:
    """Such as: the output of layer 8 at the last token."""
    if isinstance(site, ModuleSite):
        place = f"the {site.side} of the module {site.component}"
        place += "" if site.call is None else f" in call {site.call}"
    else:
        place = COMPONENT_WORDS.get(site.component, f"the {site.component.replace('_', ' ')}")
        if site.layer is not None:
            place += f" {'of' if site.component.startswith('block') else 'in'} layer {site.layer}"
        unit = "expert" if site.component == "expert_output" else "head"
        place += "" if site.head is None else f", {unit} {label_of(site.head)}"
        if site.stack:
            place += " of the vision tower" if site.stack == "vision" else f" of the {site.stack}"
    if site.dims is not None:
        place += f", dimension {label_of(site.dims)}"
    return place if site.token is None else f"{place} at {_token_in_words(site.token)}"


def _token_in_words(token: Any) -> str:
    if isinstance(token, int | str) and token in _TOKENS:
        return _TOKENS[token]
    if isinstance(token, int):
        return f"token {-token} from the end" if token < 0 else f"token {token}"
    if isinstance(token, str):
        span, _, end = token.rpartition(":")
        return f"the {end} token of {span}" if end in ("first", "last") and span else token
    if isinstance(token, Ends):
        return f"the first {token.first} and the last {token.last} tokens"
    if isinstance(token, New):
        if token.after is not None:
            return f'the new token after "{token.after}"'
        return "the new tokens" if token.index is None else f"new token {token.index}"
    if token == slice(-1, None):
        return "the last token and all later ones"
    return f"the tokens {label_of(token)}"
