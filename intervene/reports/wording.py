"""The library's own sentences, for a reader who writes no Python.

Results print sites and options as Python spells them, and saved audits hold that text. A user's
prompts, answers and tokens never pass through here.
"""

import ast
import re
from typing import Any

from intervene.analysis.audit.controls import CONTROLS
from intervene.architectures.components import COMPONENTS
from intervene.metrics import METRICS
from intervene.results.site_words import site_in_words
from intervene.sites import Site
from intervene.utils.indexing import Ends, New

_QUOTED = r"'[^']*'|\"[^\"]*\""
_SITE = re.compile(rf"\bSite(?:\.module)?\((?:{_QUOTED}|[^()'\"]|\((?:{_QUOTED}|[^()'\"])*\))*\)")
_BASIS = re.compile(r"\b(\w+)\((?:\d+, )?\{([^{}]*)\}[^()]*\)")
_WRAPPER = re.compile(r"\b(?:Alignment\(\{(.*)\}\)|Intervention\(\[(.*)\]\))")
_INFO = re.compile(r"info=\{[^{}]*\}")
_NODE = re.compile(r"\b(?:a(\d+)\.h(\d+)(?:<([qkv])>)?|m(\d+)\b(?!\.n))")
_TOKEN_CLASSES = {"slice": slice, "Ends": Ends, "New": New}
_ROLES = {"q": "the queries of ", "k": "the keys of ", "v": "the values of ", None: ""}
_PHRASES = {
    "natural=True (--natural on the command line)": "natural swaps (for the command, --natural)",
    "Give natural= a": "Give natural swaps a",
    "isolation=0.5 (--isolation on the command line)": (
        "an isolation of 0.5 (for the command, --isolation)"
    ),
    "(refit=True, or without --no-refit)": "(for the command, without --no-refit)",
    " (iv.keep_correct)": "",
    "across='mean'": "the mean",
    "use across='each'": "swap each token on its own",
    "Audit with metric='accuracy_among_answers'": "Audit by the accuracy among answers",
    " of a Rotation": "",
    " more are in .rows.": " more are not shown.",
    "the Fit that train_das or sweep_das returned": "the record of the training",
    "SteeringVector": "a steering vector",
}
_NAMES = {
    **{name: name.replace("_", " ") for name in (*METRICS, *CONTROLS, *COMPONENTS, "base_label")},
    **dict.fromkeys(["train_value", "train_iia"], "on its training labels"),
    "block_output": "layer output",
    "gradient_das": "DAS from the closed form",
}


def plain(text: str) -> str:
    """`text` with words in place of Python's sites, bases, options and names."""
    text = _WRAPPER.sub(lambda match: match[1] or match[2] or "no edit", text)
    text = _SITE.sub(lambda match: site_in_words(_site_of(match[0])), text)
    text = _INFO.sub("its values in the base and the source", text)
    text = _BASIS.sub(_basis_in_words, text)
    for python, words in _PHRASES.items():
        text = text.replace(python, words)
    return re.sub(r"\w+_\w+", lambda match: _NAMES.get(match[0], match[0]), text)


def node_in_words(name: str) -> str:
    """A node or an edge of a circuit, such as `m0->a5.h5<k>`."""

    def words(match: re.Match[str]) -> str:
        layer, head, role, mlp = match.groups()
        return f"the MLP of layer {mlp}" if mlp else f"{_ROLES[role]}head {head} of layer {layer}"

    ends = {"input": "the embeddings", "logits": "the answer"}
    return " → ".join(ends.get(end) or _NODE.sub(words, end) for end in name.split("->"))


def _site_of(text: str) -> Site:
    """The site whose `repr` is `text`. Nothing in it is run."""
    call: Any = ast.parse(text, mode="eval").body
    make: Any = Site.module if text.startswith("Site.module") else Site
    site: Site = make(*_positional(call), **_keywords(call))
    return site


def _value(node: Any) -> Any:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return _TOKEN_CLASSES[node.func.id](*_positional(node), **_keywords(node))
    return ast.literal_eval(node)


def _positional(call: Any) -> list[Any]:
    return [_value(argument) for argument in call.args]


def _keywords(call: Any) -> dict[str, Any]:
    return {keyword.arg: _value(keyword.value) for keyword in call.keywords}


def _basis_in_words(match: re.Match[str]) -> str:
    unit = {"Neurons": "neuron", "Mask": "unit"}.get(match[1], "direction")
    sizes = re.findall(rf"({_QUOTED}): (\d+)", match[2])
    parts = [f"{size} {unit}{'' if size == '1' else 's'} for {name[1:-1]}" for name, size in sizes]
    return " and ".join(parts) or match[0]
