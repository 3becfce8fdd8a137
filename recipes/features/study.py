"""Features, neurons and DAS at equal sizes, for the variable of `recipes.ioi`."""

from pathlib import Path

import torch
from torch import Tensor

import intervene as iv
from recipes import ioi
from recipes.runs import Row

LAYER, SIZES = 8, (1, 2, 4, 8, 16, 32, 64)
SITE = iv.Site("block_output", layer=LAYER, token=-1)
KINDS = {
    "das": "DAS",
    "features": "features",
    "dimensions": "the site's own dimensions",
    "neurons": "MLP neurons, layers 0 to 8",
}
_PROMPTS, _FEATURES, _ACTIVE, _EPOCHS, _BATCH = 1500, 3072, 32, 10, 512


def activations(model: iv.IntervenableModel) -> Tensor:
    """`[tokens, width]`: the layer's output on prompts with training names, first tokens aside."""
    prompts = [x.base for x in ioi.make_examples(ioi.TRAIN_NAMES, _PROMPTS, 0, seed=100)]
    site = iv.Site("block_output", layer=LAYER, token=slice(1, None))
    values = iv.collect(model, prompts, {"x": site})["x"].flatten(0, 1)
    return values[values.any(1)]  # shorter prompts end in zeros


def train_autoencoder(values: Tensor, folder: Path, seed: int) -> Row:
    """Train a top-k autoencoder of sparsify's on `values`, and save it in its format."""
    from sparsify import SparseCoder, SparseCoderConfig

    torch.manual_seed(seed)
    sae = SparseCoder(values.shape[1], SparseCoderConfig(num_latents=_FEATURES, k=_ACTIVE))
    sae.b_dec.data = values.mean(0)
    optimizer = torch.optim.Adam(sae.parameters(), lr=1e-3)
    for _ in range(_EPOCHS):
        for batch in values[torch.randperm(len(values))].split(_BATCH):
            optimizer.zero_grad()
            sae(batch).fvu.backward()
            sae.remove_gradient_parallel_to_decoder_directions()
            optimizer.step()
            sae.set_decoder_norm_to_unit_norm()
    sae.save_to_disk(folder)
    return {"tokens": len(values)}


def compare(model: iv.IntervenableModel, sae: iv.SparseAutoencoder, seed: int) -> Row:
    """The IIA of each kind and size on flips with names that nothing was trained on."""
    train = ioi.make_examples(ioi.TRAIN_NAMES, count=200, flips=100, seed=seed)
    test = ioi.make_examples(ioi.TEST_NAMES, count=100, flips=100, seed=seed)
    in_mlps = [iv.Site("mlp_activation", layer=at, token=-1) for at in range(LAYER + 1)]
    ranked = {
        "features": iv.patch_features(model, train, {SITE: sae}),
        "dimensions": iv.patch_features(model, train, [SITE]),
        "neurons": iv.patch_features(model, train, in_mlps),
    }
    alignments = {
        f"{kind} {size}": units.top(size, signed=True)
        for kind, units in ranked.items()
        for size in SIZES
    }
    sweep = iv.sweep_das(
        model,
        train,
        test,
        sites=[SITE],
        ranks=SIZES,
        seeds=seed,
        alignments=alignments,
        epochs=5,
        batch_size=20,
    )
    scores: dict[str, list[float]] = {kind: [] for kind in KINDS}
    for row in sweep.rows:
        scores[row["method"].split()[0]].append(row["iia"])
    check = iv.check_autoencoder(model, sae, test)
    whole = iv.evaluate(model, iv.Swap(SITE, iv.SourceOf("slot")), test)
    features = ranked["features"]
    error = features.others[SITE]["error"]
    return {
        "scores": scores,
        "whole": whole.value,
        "no_intervention": sweep.rows[0]["no_intervention"],
        "variance_explained": check.variance_explained,
        "loss_recovered": check.loss_recovered,
        "error_share": error / (error + float(features.values[SITE].sum())),
    }
