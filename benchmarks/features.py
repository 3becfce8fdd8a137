"""What it costs to rank every neuron of GPT-2, and every feature of a large dictionary."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file

import intervene as iv
from benchmarks.timing import now, watching_memory
from recipes import ioi
from recipes.locate.tasks import GPT2, load

_PAIRS, _FEATURES, _ACTIVE, _BUDGET = 200, 65_536, 32, 5e8


def random_dictionary(width: int) -> iv.SparseAutoencoder:
    """A top-k autoencoder with random weights, through the files of sparsify."""
    directions = torch.randn(_FEATURES, width, generator=torch.Generator().manual_seed(0)) / width
    weights = {"encoder.weight": directions, "W_dec": directions.clone()}
    weights |= {"encoder.bias": torch.zeros(_FEATURES), "b_dec": torch.zeros(width)}
    with tempfile.TemporaryDirectory() as folder:
        save_file(weights, Path(folder, "sae.safetensors"))
        Path(folder, "cfg.json").write_text(json.dumps({"d_in": width, "k": _ACTIVE}))
        return iv.SparseAutoencoder.from_pretrained(folder)


def main(argv: list[str] | None = None) -> None:
    """Print the figures of one run."""
    argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__).parse_args(
        argv
    )
    model, examples = load(GPT2), ioi.make_examples(ioi.TRAIN_NAMES, _PAIRS, _PAIRS, seed=0)
    outputs, neurons = (
        [iv.Site(component, layer=layer) for layer in range(12)]
        for component in ("mlp_output", "mlp_activation")
    )
    options: dict[str, Any] = {"progress": False}
    iv.patch(model, examples[:8], outputs, method="attribution", check=0, **options)  # a warm-up

    sae, site = random_dictionary(768), iv.Site("block_output", layer=8)
    before, peaks = psutil.Process().memory_info().rss, []
    for units in None, sae:  # the first shows what the passes themselves take
        began = now()
        with watching_memory() as samples:
            iv.patch_features(
                model, examples, {site: units}, budget=iv.Budget(host=_BUDGET), **options
            )
        peaks.append((max(samples) - before) / 1e9)
    print(
        f"{_FEATURES:,} features: {now() - began:.1f} s, and {peaks[1]:.2f} GB more, beside "
        f"{peaks[0]:.2f} GB with no dictionary"
    )
    del sae

    began = now()
    iv.patch(model, examples, outputs, method="attribution", **options)
    of_mlps, began = now() - began, now()
    count = len(iv.patch_features(model, examples, neurons, **options).rows)
    of_neurons = now() - began
    ratio = of_neurons / of_mlps
    print(f"12 MLPs: {of_mlps:.1f} s; {count:,} neurons: {of_neurons:.1f} s ({ratio:.2f})")


if __name__ == "__main__":
    main()
