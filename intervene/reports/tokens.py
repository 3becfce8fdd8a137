"""The real tokens at each column of a heatmap."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from intervene.analysis.locate.result import Located
from intervene.data import encoding
from intervene.data.differences import names_a_difference, with_differences
from intervene.data.examples import Example
from intervene.inputs.images.regions import IMAGE
from intervene.inputs.layout import positions
from intervene.inputs.tables import TokenTable
from intervene.model import IntervenableModel
from intervene.utils.plotting import visible


@dataclass(frozen=True)
class TokenColumn:
    """A position or a span, and its text in the first base. `varies` if other bases differ."""

    token: int | str
    text: str
    varies: bool

    @property
    def shown(self) -> str:
        """The text, short and with nothing invisible in it."""
        return visible(self.text)


@dataclass(frozen=True)
class TokenColumns:
    """The columns of a heatmap.

    Attributes:
        origin: The example whose tokens they show, or `None` if they show the decoder's.
    """

    columns: list[TokenColumn]
    origin: str | None

    def quoted(self) -> dict[int | str, str]:
        """Each token's text in quotation marks, so that no spreadsheet reads a number or a date."""
        return {
            column.token: json.dumps(column.text, ensure_ascii=False) for column in self.columns
        }


def tokens_found(found: Located) -> TokenColumns:
    """The words that a search saw at its tokens."""
    words = {row["token"]: row["word"] for row in found.screen.rows}
    columns = [TokenColumn(token, word, varies=False) for token, word in words.items()]
    return TokenColumns(columns, origin=None)


def tokens_of(
    model: IntervenableModel,
    examples: Sequence[Example],
    tokens: Sequence[int | str],
    decoder_tokens: tuple[int, ...] = (),
) -> TokenColumns:
    """What the bases of `examples` have at each of `tokens`, or else what the decoder has."""
    columns = []
    if decoder_tokens:
        texts = [model.tokenizer.decode([token_id]) for token_id in decoder_tokens]
        for token in tokens:
            text = "".join(texts) if isinstance(token, str) else texts[token]
            columns.append(TokenColumn(token, text, varies=False))
        return TokenColumns(columns, origin=None)
    if any(map(names_a_difference, tokens)):
        examples = with_differences(model._network, examples, "test")
    bases = [Example(example.base, {}, 0, origin=example.origin) for example in examples]
    data = encoding.build(model._network, [], {"examples": bases})
    rows = data.table.rows if isinstance(data.table, TokenTable) else []
    for token in tokens:
        ids_by_row = []
        for row in rows:
            selected = positions(token, row.length, row.spans, "")
            content = row.content
            ids_by_row.append(tuple(content[position] for position in selected))
        ids = list(ids_by_row[data.bases[0]])
        text = IMAGE if min(ids) < 0 else model.tokenizer.decode(ids)
        columns.append(TokenColumn(token, text, varies=len(set(ids_by_row)) > 1))
    return TokenColumns(columns, origin=data.name(0))
