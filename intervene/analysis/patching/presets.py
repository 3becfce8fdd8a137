"""The usual grids of activation patching: layers by tokens, and layers by heads."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from intervene.analysis.patching.edits import EditAt
from intervene.analysis.patching.layout import GridLayout
from intervene.analysis.patching.over_image import starts_with_an_image
from intervene.analysis.patching.pairs import WITHOUT_SOURCES, as_pairs
from intervene.analysis.patching.result import PatchGrid
from intervene.analysis.patching.run import patch_grid
from intervene.analysis.site_lists import listed_heads
from intervene.architectures.grid import label_of, layers_of_one, listed
from intervene.architectures.network import Network, network_of
from intervene.data import encoding
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.hooks.module_sites import layout_at
from intervene.inputs.tables import TokenTable
from intervene.metrics import MetricsLike
from intervene.model import IntervenableModel
from intervene.results.calls import recorded
from intervene.sites import Across, Location, Site


@recorded
def patch_tokens(
    model: IntervenableModel,
    examples: Iterable[Example],
    *,
    component: str = "block_output",
    layers: int | Iterable[int] | None = None,
    tokens: Any = None,
    across: Across = "each",
    stack: str | None = None,
    edit: EditAt | None = None,
    metric: MetricsLike | None = None,
    method: str = "exact",
    gradient: str | None = None,
    check: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
) -> PatchGrid:
    """Find which layers and tokens carry the answer, by activation patching.

    Each cell of the grid swaps one layer's whole activation at one token from the source into the
    base, and measures how far that moves the answer.

    Args:
        model: The wrapped model.
        examples: As for `patch`.
        component: What to patch in each layer.
        layers: The default is all that have the component.
        tokens: Each entry is one column's `token`. The default is every position, for which all
            inputs must have one length.
        across: That of every site.
        stack: Which list of blocks, if the model has several: `"encoder"` or `"decoder"`.
        edit: As for `patch`.
        metric: As for `patch`.
        method: As for `patch`.
        gradient: As for `patch`.
        check: As for `patch`.
        seed: As for `patch`.
        batch_size: The number of examples in one step.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        The metric for each layer, token and example, beside its value with no patch.
    """
    config = ExecutionConfig.of(patch_tokens, options, batch_size)
    network = network_of(model)
    variable = None
    if edit is None:
        examples, variable = as_pairs(examples, WITHOUT_SOURCES)
    examples = encoding.checked_examples(examples, "examples")
    patched_layers = layers_of_one(network.architecture, component, layers, stack)
    if tokens is None:
        first = Site(component, layer=patched_layers[0], stack=stack)
        names = _position_names(network, examples, Location(first, variable))
        tokens = range(len(names))
    else:
        tokens = [Site(component, token=token).token for token in listed(tokens, "tokens")]
        names = [label_of(token) for token in tokens]
    site = Site(component, across=across, stack=stack)
    cells = [
        [replace(site, layer=layer, token=token) for token in tokens] for layer in patched_layers
    ]
    return patch_grid(
        model,
        examples,
        GridLayout(cells, "token", names),
        edit=edit,
        metric=metric,
        method=method,
        gradient=gradient,
        check=check,
        seed=seed,
        config=config,
    )


@recorded
def patch_heads(
    model: IntervenableModel,
    examples: Iterable[Example],
    *,
    component: str = "head_output",
    layers: int | Iterable[int] | None = None,
    heads: Any = None,
    token: Any = None,
    across: Across = "each",
    stack: str | None = None,
    edit: EditAt | None = None,
    metric: MetricsLike | None = None,
    method: str = "exact",
    gradient: str | None = None,
    check: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
) -> PatchGrid:
    """Find which attention heads carry the answer, by activation patching.

    Each cell of the grid swaps one head's activation from the source into the base, and measures
    how far that moves the answer.

    Args:
        model: The wrapped model.
        examples: As for `patch`.
        component: What to patch in each layer.
        layers: The default is all that have the component.
        heads: Each entry is one column's `head`. The default, or `"all"`, is every head.
        token: The tokens to patch in every cell. The default is all.
        across: That of every site.
        stack: Which list of blocks, if the model has several: `"encoder"` or `"decoder"`.
        edit: As for `patch`.
        metric: As for `patch`.
        method: As for `patch`.
        gradient: As for `patch`.
        check: As for `patch`.
        seed: As for `patch`.
        batch_size: The number of examples in one step.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        The metric for each layer, head and example, beside its value with no patch.
    """
    config = ExecutionConfig.of(patch_heads, options, batch_size)
    architecture = network_of(model).architecture
    patched_layers = layers_of_one(architecture, component, layers, stack)
    site = Site(component, layer=patched_layers[0], token=token, across=across, stack=stack)
    heads = listed_heads(architecture, site, "all" if heads is None else heads)
    cells = [[replace(site, layer=layer, head=head) for head in heads] for layer in patched_layers]
    names = [label_of(cell.head) for cell in cells[0]]
    return patch_grid(
        model,
        examples,
        GridLayout(cells, "head", names),
        edit=edit,
        metric=metric,
        method=method,
        gradient=gradient,
        check=check,
        seed=seed,
        config=config,
    )


def _position_names(network: Network, examples: Sequence[Example], location: Location) -> list[str]:
    """A name for each position, provided that every input has the same positions."""
    site, variable = location
    averaged = Location(replace(site, across="mean"), variable)  # this allows unequal lengths
    if variable is None:
        examples = [replace(example, sources={}) for example in examples]
    data = encoding.build(network, [averaged], {"examples": examples})
    table = data.table
    stream = network.architecture.locate(site).view.stream
    is_text = isinstance(table, TokenTable) and stream in ("main", "state")
    if not is_text and starts_with_an_image(network, data):
        rows = table.rows if isinstance(table, TokenTable) else []
        if len({row.images and row.images.units for row in rows}) > 1:
            raise InputError("The images differ in size or number. Give tokens=, such as 'image'.")
        return list(map(str, range(layout_at(network, table.batch(data.bases[:1]), site).longest)))
    if not is_text or not isinstance(table, TokenTable):
        raise InputError("This component's tokens are not those of a text. Give tokens=.")
    counts = np.array([row.length for row in table.rows])
    in_bases = counts[data.bases]
    in_sources = in_bases if variable is None else counts[data.sources[variable]]
    length = in_bases[0]
    unequal = np.flatnonzero((in_bases != length) | (in_sources != length))
    if len(unequal):
        example = unequal[0]
        found = f"{in_bases[example]} and {in_sources[example]} in its base and source"
        if variable is None:
            found = str(in_bases[example])
        raise InputError(
            f"examples[0].base has {length} tokens, but examples[{example}] has {found}, so "
            "positions do not line up. Use inputs of one length, or give tokens= as span "
            "names or as positions from the end, such as [-3, -2, -1]."
        )
    names, tokenizer = [], network.collator.tokenizer
    for position, token in enumerate(table.rows[data.bases[0]].fields["input_ids"][:length]):
        text = repr(tokenizer.decode([token]))[1:-1].strip() if tokenizer else ""
        names.append(f"{position} {text}".strip())
    return names
