"""Small autoencoders of every architecture, as SAELens and sparsify build and save them.

With those two installed, `python -m tests.support.written_autoencoders` writes any that the
fixtures lack, each with the features and the output that its own library computes.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parents[1] / "fixtures" / "autoencoders"
WIDTH, COUNT = 16, 24
INPUTS = 2 * torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(0)) + 0.5
TOP, BLOCKS = {"k": 3}, {"block_size": 4}
RESCALED = TOP | {"rescale_acts_by_decoder_norm": True}
SAELENS = {
    "standard": {},
    "standard-no_shift": {"apply_b_dec_to_input": False},
    "standard-length": {"normalize_activations": "constant_norm_rescale"},
    "standard-heads": {"reshape_activations": "hook_z"},
    "gated": {},
    "topk": TOP,
    "topk-rescaled": RESCALED,
    "topk-layer_norm": TOP | {"normalize_activations": "layer_norm"},
    "abstopk": TOP,
    "jumprelu": {},
    "topk_bsf": BLOCKS | RESCALED,
    "jumprelu_bsf": BLOCKS,
    "matching_pursuit": {},
    "matching_pursuit-fixed": {"max_iterations": 5, "stop_on_duplicate_support": False},
    "befond": {"inference_step_size": 0.3, "prior_retention": 0.8, "kl_beta": 0.7},
    "transcoder": {},
    "skip_transcoder": {"normalize_activations": "constant_norm_rescale"},
    "topk_transcoder": RESCALED,
    "topk_skip_transcoder": TOP,
    "jumprelu_transcoder": {},
    "jumprelu_skip_transcoder": {},
}
SPARSIFY = {
    "topk": {},
    "groupmax": {"activation": "groupmax"},
    "transcoder": {"transcode": True},
    "skip_transcoder": {"transcode": True, "skip_connection": True},
}
NAMES = [*(f"saelens-{name}" for name in SAELENS), *(f"sparsify-{name}" for name in SPARSIFY)]


def build(name):
    """The library's own object, with random weights."""
    library, _, variant = name.partition("-")
    if library == "sparsify":
        from sparsify import SparseCoder, SparseCoderConfig

        sae = SparseCoder(WIDTH, SparseCoderConfig(num_latents=COUNT, k=3, **SPARSIFY[variant]))
    else:
        from sae_lens.registry import get_sae_class
        from sae_lens.saes.sae import SAEMetadata

        kind, config = get_sae_class(variant.partition("-")[0])
        options = {"d_in": WIDTH, "d_sae": COUNT, **SAELENS[variant]}
        names = {"hook_name": "blocks.1.hook_resid_post"}
        if "transcoder" in variant:
            options |= {"d_out": WIDTH, "apply_b_dec_to_input": False}
            names = {"hook_name": "blocks.1.mlp.hook_in", "hook_name_out": "blocks.1.hook_mlp_out"}
        elif "heads" in variant:
            names = {"hook_name": "blocks.1.attn.hook_z"}
        sae = kind(config(**options, metadata=SAEMetadata(**names)))
    generator = torch.Generator().manual_seed(1)
    for key, weight in sae.named_parameters():
        weight.data = torch.randn(weight.shape, generator=generator) / 4
        if key == "threshold":
            weight.data = weight.data.abs() * (20 if "bsf" in name else 5)
    return sae.eval().requires_grad_(False)


def computed(name, sae):
    """The features and the output for `INPUTS`, by the library's own code."""
    if name.startswith("sparsify"):
        found = sae(INPUTS)
        features = torch.zeros(len(INPUTS), COUNT)
        return features.scatter(1, found.latent_indices, found.latent_acts), found.sae_out
    inputs = INPUTS.view(-1, 4, 4) if "heads" in name else INPUTS
    return sae.encode(inputs), sae(inputs).flatten(1)


def folder_of(name):
    """sparsify names the folder after the module."""
    if name.startswith("saelens"):
        return FOLDER / name
    return FOLDER / name / ("layers.1.mlp" if "transcoder" in name else "layers.1")


if __name__ == "__main__":
    for name in NAMES:
        if not folder_of(name).exists():
            sae = build(name)
            (sae.save_model if name.startswith("saelens") else sae.save_to_disk)(folder_of(name))
            features, output = computed(name, sae)
            save_file({"features": features, "output": output}, FOLDER / f"{name}.safetensors")
