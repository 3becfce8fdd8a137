"""The real tokens at each column of a heatmap."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from intervene.data import encoding
from intervene.data.examples import Example
from intervene.inputs.layout import positions
from intervene.inputs.tables import TokenTable
from intervene.model import IntervenableModel

_LONGEST_LABEL = 20


@dataclass(frozen=True)
class Column:
    """A position or a span, and its text in the first base. `varies` if other bases differ."""

    token: int | str
    text: str
    varies: bool

    @property
    def shown(self) -> str:
        """The text, short and with nothing invisible in it."""
        text = self.text.strip(" ") or self.text.replace(" ", "\N{OPEN BOX}")
        text = "".join(own if own.isprintable() else repr(own)[1:-1] for own in text)
        return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"


@dataclass(frozen=True)
class Tokens:
    """The columns of a heatmap, and the example whose tokens they show, unless the decoder's."""

    columns: list[Column]
    origin: str | None

    def quoted(self) -> dict[int | str, str]:
        """Each token's text in quotation marks, so that no spreadsheet reads a number or a date."""
        return {own.token: json.dumps(own.text, ensure_ascii=False) for own in self.columns}


def tokens_of(
    model: IntervenableModel,
    examples: Sequence[Example],
    tokens: Sequence[int | str],
    decoder_tokens: tuple[int, ...] = (),
) -> Tokens:
    """What the bases of `examples` have at each of `tokens`, or else what the decoder has."""
    if decoder_tokens:
        texts = [model.tokenizer.decode([own]) for own in decoder_tokens]
        shown = ["".join(texts) if isinstance(at, str) else texts[at] for at in tokens]
        return Tokens([*map(Column, tokens, shown, [False] * len(tokens))], None)
    bases = [Example(example.base, {}, 0, origin=example.origin) for example in examples]
    data = encoding.build(model._network, [], {"examples": bases})
    rows = data.table.rows if isinstance(data.table, TokenTable) else []
    columns = []
    for token in tokens:
        ids: list[Any] = [
            tuple(row.fields["input_ids"][at] for at in positions(token, row.length, row.spans, ""))
            for row in rows
        ]
        text = model.tokenizer.decode(list(ids[data.bases[0]]))
        columns.append(Column(token, text, len(set(ids)) > 1))
    return Tokens(columns, data.name(0))
