"""The tokens to search, lined up across prompts of unequal length."""

from collections.abc import Sequence
from dataclasses import dataclass

from intervene.architectures.grid import label_of
from intervene.architectures.network import Network
from intervene.data.differences import AFTER_DIFFERENCE, DIFFERENCE, common_start
from intervene.inputs.images.regions import IMAGE, names_an_image
from intervene.inputs.layout import positions
from intervene.inputs.tokens import TokenRow
from intervene.utils.indexing import Token
from intervene.utils.plotting import visible

# For each example, its base and then its sources.
Pairs = Sequence[Sequence[TokenRow]]
_BY_DIFFERENCE = f"{DIFFERENCE}:first", f"{DIFFERENCE}:last", AFTER_DIFFERENCE
_RARELY = 0.1  # a token that differs in no more than this share of the pairs counts as shared


@dataclass(frozen=True, eq=False)  # sites at one token share one object
class Column:
    """One token of every prompt.

    Attributes:
        token: How a site selects it.
        word: Its text in the shortest base. It is empty without a tokenizer.
        place: Its position there.
        varies: Whether other bases have other text there.
        differs: Whether a base and its source often have different tokens there, where the swap
            changes the label.
    """

    token: Token
    word: str = ""
    place: int = 0
    varies: bool = False
    differs: bool = False

    @property
    def label(self) -> str:
        """For the axis of a plot."""
        if not self.word or self.word == self.token:
            return label_of(self.token)
        return f"{self.word}{'*' if self.varies else ''} ({label_of(self.token)})"


def aligned_tokens(network: Network, train: Pairs, every: Pairs) -> list[Token]:
    """The tokens that `every` input has, and at which a swap can change a training example.

    They are the ends of named spans, the positions from the end, and the ends of the place where a
    pair differs. Of several that select the same tokens, the first is kept.
    """
    rows = [row for pair in every for row in pair]
    shortest = min(row.length for row in rows)
    spans = [name for name in rows[0].spans if all(name in row.spans for row in rows)]
    named = [name for name in spans if name not in (DIFFERENCE, AFTER_DIFFERENCE)]
    named = [name for name in named if not (rows[0].images and names_an_image(name))]
    candidates: list[Token] = [-1] if network.architecture.is_causal else [0]
    candidates += [f"{name}:{end}" for end in ("last", "first") for name in named]
    candidates += [*range(-shortest, 0), *(_BY_DIFFERENCE if DIFFERENCE in spans else ())]

    training_rows = [row for pair in train for row in pair]
    if training_rows[0].images:  # one patch seldom matters, so all of them are one column
        first, *others = candidates
        candidates = [first, *(x for x in others if not _is_in_an_image(x, training_rows[0]))]
    by_places: dict[tuple[int, ...], Token] = {}
    for token in candidates:
        by_places.setdefault(tuple(_places(token, row)[-1] for row in training_rows), token)
    tokens = [by_places[places] for places in sorted(by_places, key=sum)]
    if IMAGE in spans and all(len({len(_places(IMAGE, row)) for row in x}) == 1 for x in every):
        tokens.insert(sum(places[0] < _places(IMAGE, rows[0])[0] for places in by_places), IMAGE)
    if not network.architecture.is_causal:
        return tokens
    starts = [common_start(pair) for pair in train]
    return [token for token in tokens if token == -1 or _follows_a_difference(token, train, starts)]


def column_of(network: Network, token: Token, pairs: Pairs) -> Column:
    """What `pairs` have at `token`."""

    def ids(row: TokenRow) -> tuple[int, ...]:
        content = row.content
        return tuple(content[place] for place in _places(token, row))

    differing = sum(len({ids(row) for row in pair}) > 1 for pair in pairs)
    tokenizer = network.collator.tokenizer
    shown = min((pair[0] for pair in pairs), key=lambda base: base.length)
    text = IMAGE
    if min(ids(shown)) >= 0:
        text = tokenizer.decode(list(ids(shown))) if tokenizer else ""
    return Column(
        token,
        visible(text),
        _places(token, shown)[-1],
        varies=len({ids(pair[0]) for pair in pairs}) > 1,
        differs=differing > _RARELY * len(pairs),
    )


def _places(token: Token, row: TokenRow) -> Sequence[int]:
    return positions(token, row.length, row.spans, "an input")


def _is_in_an_image(token: Token, row: TokenRow) -> bool:
    return row.content[_places(token, row)[-1]] < 0


def _follows_a_difference(token: Token, train: Pairs, starts: Sequence[int]) -> bool:
    """Before that, a causal model computes the same for a base and its source."""
    for pair, start in zip(train, starts, strict=True):
        places = {_places(token, row)[-1] for row in pair}
        if len(places) > 1 or max(places) >= start:
            return True
    return False
