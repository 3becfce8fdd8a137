"""The causal model of MoNLI, and the examples that test each hypothesis about it."""

import re
import warnings
from typing import Any

import intervene as iv
from recipes.monli.corpus import Pair

# What the examples of each hypothesis swap. `lexeme` is the hypothesis's word.
SWAPS: dict[str, list[Any]] = {
    "both": ["negation", "lexical", ("negation", "lexical")],
    "lexical": ["lexical"],
    "negation": ["negation"],
    "identity": ["lexeme"],
}


def causal_model(pairs: list[Pair]) -> iv.CausalModel:
    """Lexical entailment, reversed under negation. It knows the word pairs of `pairs` alone."""
    entails = {pair.words[::-1]: not pair.entails for pair in pairs}
    entails |= {pair.words: pair.entails for pair in pairs}

    def label(lexical: bool | None, negation: bool) -> str | None:
        if lexical is None:  # as for "car" and "tree"
            return None
        return "entailment" if lexical != negation else "neutral"

    return iv.CausalModel(
        ["premise_word", "lexeme", "negation"],
        {
            "lexical": lambda premise_word, lexeme: entails.get((premise_word, lexeme)),
            "label": label,
        },
    )


def record(pair: Pair, tokenizer: Any) -> dict[str, Any]:
    """The causal model's inputs, and the network's with its spans."""
    encoded = tokenizer([pair.text])

    def token_at(side: int, character: int) -> Any:
        string, offset = pair.locate(side, character)
        return encoded.char_to_token(0, offset, sequence_index=string)

    spans: dict[str, list[int]] = {"negation": []}
    for side, name in enumerate(("premise_word", "hypothesis_word")):
        letters = range(pair.starts[side], pair.starts[side] + len(pair.words[side]))
        spans[name] = sorted({token_at(side, letter) for letter in letters} - {None})
        # Where there is no "not", the token before the word stands in for it.
        negation = re.search(r"\bnot\b", pair.sentences[side])
        spans["negation"].append(
            token_at(side, negation.start()) if negation else spans[name][0] - 1
        )
    return {
        "premise_word": pair.words[0],
        "lexeme": pair.words[1],
        "negation": pair.negated,
        "text": iv.Batch(pair.text, spans=spans),
    }


def examples(
    model: iv.CausalModel, records: list[dict[str, Any]], hypothesis: str, count: int, seed: int
) -> iv.Counterfactuals:
    """Examples with balanced labels, half of which the swap changes."""
    with warnings.catch_warnings():
        # Few words have both a hypernym and a hyponym, so examples of `identity` repeat. The
        # recipe prints how many are distinct, and how often `lexical` gives the same label.
        warnings.filterwarnings("ignore", "Only .* are distinct|.* gives the same labels")
        (data,) = iv.counterfactuals(
            model,
            records,
            SWAPS[hypothesis],
            sizes=[count],
            to_input=lambda text: text,
            changed=0.5,
            seed=seed,
        )
    return data
