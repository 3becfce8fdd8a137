"""What the configs and weights of SAELens, sparsify, Gemma Scope and dictionary_learning mean.

Each reader takes the tensors that it uses out of `weights`, so that any left over can be refused.
"""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from intervene.errors import Argument, InputError, StorageError
from intervene.interventions.bases.autoencoders import trained_sites
from intervene.interventions.bases.autoencoders.dictionary import Dictionary, Form
from intervene.sites import PAIR, Site

Config = dict[str, Any]
Weights = dict[str, Tensor]
_NORMALISATIONS = {"none": None, "constant_norm_rescale": "length", "layer_norm": "layer_norm"}
_SAELENS = (
    "standard gated topk abstopk jumprelu topk_bsf jumprelu_bsf matching_pursuit befond transcoder "
    "skip_transcoder topk_transcoder topk_skip_transcoder jumprelu_transcoder "
    "jumprelu_skip_transcoder"
).split()
_DICTIONARY_LEARNING = (
    "AutoEncoder AutoEncoderNew GatedAutoEncoder JumpReluAutoEncoder AutoEncoderTopK BatchTopKSAE "
    "MatryoshkaBatchTopKSAE"
).split()


@dataclass(kw_only=True)
class Description:
    """What an autoencoder's files say.

    Attributes:
        scale: The factor by which activations were multiplied in training. `None` is unknown.
        centred: Whether their mean over the width was removed. `None` is unknown.
    """

    tensors: dict[str, Any]
    form: Form = field(default_factory=Form)
    site: Site | None = None
    scale: float | None = 1.0
    centred: bool | None = False

    def dictionary(self, scale: float | None, centred: bool | None) -> Dictionary:
        """The autoencoder, for the model's own activations. The arguments override the files."""
        scale = self.scale if scale is None else scale
        centred = self.centred if centred is None else centred
        if scale is None:
            raise InputError(
                "This autoencoder was trained on activations times a constant, which is not in its "
                "files. Give it as ",
                Argument("scale"),
                ": SAELens lists it as norm_scaling_factor in its pretrained_saes.yaml. It is 1 if "
                "the weights already include it.",
            )
        if centred is None:
            raise InputError(
                "These files do not say whether the activations were centred. Give ",
                Argument("centred", True),
                " if it was trained on a model with layer norms, such as GPT-2 or Pythia, as "
                "TransformerLens loads it by default. Otherwise give False.",
            )
        tensors = dict(self.tensors)
        if scale != 1:
            tensors["encoder"] = tensors["encoder"] * scale
            for name in ("decoder", "shift", "offset"):
                if tensors.get(name) is not None:
                    tensors[name] = tensors[name] / scale
        return Dictionary(replace(self.form, centres=centred), **tensors)


def saelens(config: Config, weights: Weights, path: str) -> Description:
    """SAELens, from version 6 on or before it."""
    is_old = "metadata" not in config
    facts = _renamed(config) if is_old else config | (config["metadata"] or {})
    architecture = facts.get("architecture", "standard")
    _require_known("architecture", architecture, _SAELENS)
    decoder, offset = weights.pop("W_dec"), weights.pop("b_dec")
    transcodes = architecture.endswith("transcoder")
    subtracts = facts.get("apply_b_dec_to_input", True) and not transcodes
    tensors = {"decoder": decoder, "offset": offset, "shift": offset if subtracts else None}
    options: dict[str, Any] = {"transcodes": transcodes}
    if architecture == "matching_pursuit":
        tensors |= {"encoder": decoder.T, "offset": tensors["shift"]}
        options["search"] = {
            "name": architecture,
            "steps": facts["max_iterations"] or decoder.shape[1],
            "enough": facts["residual_threshold"],
            "stops_on_repeat": facts["stop_on_duplicate_support"],
        }
    elif architecture == "befond":
        scales = weights.pop("decoder_norms")
        encoder = weights.pop("noise_precision") @ decoder.T * scales
        prior = weights.pop("prior_logits")
        tensors |= {"encoder": encoder, "bias": prior, "shift": offset, "scales": scales}
        options["search"] = {
            "name": architecture,
            "steps": facts["n_inference_steps"],
            "step_size": min(facts["inference_step_size"], 1e30),  # JSON has no infinity
            "retention": facts["prior_retention"],
            "beta": facts["kl_beta"],
        }
    elif architecture == "gated":
        weights.pop("b_enc", None)  # some versions save one, and none uses it
        tensors |= _gated(*map(weights.pop, ("W_enc", "b_gate", "b_mag", "r_mag")))
    else:
        tensors |= {"encoder": weights.pop("W_enc"), "bias": weights.pop("b_enc")}
        if architecture.endswith("_bsf"):
            options["block"] = facts["block_size"]
        elif architecture == "abstopk":
            options["block"] = 1
        if "topk" in architecture:
            options["top"] = facts["k"]
        if "jumprelu" in architecture:
            tensors["threshold"] = weights.pop("threshold").clamp(min=0)
        if "skip" in architecture:
            tensors["skip"] = weights.pop("W_skip").T
        if facts.get("rescale_acts_by_decoder_norm"):
            tensors |= _with_unit_decoder(tensors, options.get("block", 1))
    if "scaling_factor" in weights:
        tensors["decoder"] = decoder * weights.pop("scaling_factor")[:, None]

    normalisation = facts.get("normalize_activations") or "none"
    is_scaled = normalisation in (True, "expected_average_only_in")
    if not is_scaled:
        _require_known("normalisation", normalisation, list(_NORMALISATIONS))
        options["normalisation"] = _NORMALISATIONS[normalisation]
    site = trained_sites.of_saelens(facts, transcodes)
    options["standardises"] = trained_sites.reads_before_norm(site)
    centred = _centring(site, facts.get("model_from_pretrained_kwargs"), is_old)
    scale = None if is_scaled else 1.0
    return Description(
        tensors=tensors, form=Form(**options), site=site, scale=scale, centred=centred
    )


def _renamed(config: Config) -> Config:
    """A config from before SAELens 6, in today's terms."""
    facts = {"hook_name": config.get("hook_point"), **config}
    facts.setdefault("hook_head_index", config.get("hook_point_head_index"))
    function = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    _require_known("activation function", function, ["relu", "topk"])
    if function == "topk":
        options = config["activation_fn_kwargs"]
        facts |= {"architecture": "abstopk" if options.get("signed") else "topk", "k": options["k"]}
    return facts


def _centring(site: Site | None, loading: Config | None, is_old: bool) -> bool | None:
    """Whether TransformerLens centred the activations at `site`, given how it loaded the model."""
    if trained_sites.reads_before_norm(site):
        return None  # that depends on the kind of norm
    if site is not None and site.component == "head_output":
        if loading and loading.get("fold_value_biases"):
            raise StorageError(
                "it was trained on heads' outputs without their value biases (fold_value_biases), "
                "and no site gives those"
            )
        return False
    if site is None or site.component not in trained_sites.IN_THE_STREAM:
        return False
    if loading is None and is_old:
        return None
    return bool(loading and loading.get("center_writing_weights"))


def sparsify(config: Config, weights: Weights, path: str) -> Description:
    """EleutherAI's sparsify. The folder is named after the module."""
    activation, transcodes = config.get("activation", "topk"), bool(config.get("transcode"))
    _require_known("activation", activation, ["topk", "groupmax"])
    offset, skip = weights.pop("b_dec"), weights.pop("W_skip", None)
    tensors = {
        "encoder": weights.pop("encoder.weight").T,
        "bias": weights.pop("encoder.bias"),
        "decoder": weights.pop("W_dec"),
        "shift": None if transcodes else offset,
        "offset": offset,
        "skip": None if skip is None else skip.T,
    }
    form = Form(
        top=config["k"],
        in_groups=activation == "groupmax",
        block=1 if config.get("signed") else None,
        transcodes=transcodes,
    )
    return Description(tensors=tensors, form=form, site=trained_sites.of_sparsify(path, transcodes))


def gemma_scope(config: Config, weights: Weights, path: str) -> Description:
    """Gemma Scope and Gemma Scope 2. The first has no config, and its path names its site."""
    _require_known("architecture", config.get("architecture", "jump_relu"), ["jump_relu"])
    for name in weights.keys() & {"w_enc", "w_dec"}:
        weights[name.capitalize()] = weights.pop(name)
    tensors: dict[str, Any] = {
        "encoder": weights.pop("W_enc"),
        "bias": weights.pop("b_enc"),
        "threshold": weights.pop("threshold").clamp(min=0),
        "decoder": weights.pop("W_dec"),
        "offset": weights.pop("b_dec"),
        "skip": weights.pop("affine_skip_connection", None),
    }
    if tensors["decoder"].ndim != 2:
        raise StorageError("it writes to several layers, and cross-layer ones are not supported")
    site = trained_sites.of_gemma_scope(config, path)
    reads, writes = (config.get(f"hf_hook_point_{end}") for end in ("in", "out"))
    form = Form(
        transcodes=writes not in (None, reads) or (site is not None and PAIR in site.component),
        standardises=trained_sites.reads_before_norm(site),
    )
    scale = 1.0
    if site == Site("embedding_output"):  # it was trained on them before Gemma scales them up
        scale = 1 / math.sqrt(len(tensors["encoder"]))
    return Description(tensors=tensors, form=form, site=site, scale=scale)


def dictionary_learning(config: Config, weights: Weights, path: str) -> Description:
    """Marks, Karvonen and Mueller's dictionary_learning."""
    trainer = config["trainer"]
    kind = trainer["dict_class"]
    _require_known("dict_class", kind, _DICTIONARY_LEARNING)
    tensors: dict[str, Any] = {}
    if "W_enc" in weights:
        tensors = {"encoder": weights.pop("W_enc"), "decoder": weights.pop("W_dec")}
    else:
        tensors = {name: weights.pop(f"{name}.weight").T for name in ("encoder", "decoder")}
    if kind == "GatedAutoEncoder":
        tensors |= _gated(tensors["encoder"], *map(weights.pop, ("gate_bias", "mag_bias", "r_mag")))
    else:
        tensors["bias"] = weights.pop("b_enc" if "b_enc" in weights else "encoder.bias")
    offsets = {"AutoEncoder": "bias", "AutoEncoderNew": "decoder.bias"}
    offsets["GatedAutoEncoder"] = "decoder_bias"
    tensors["offset"] = weights.pop(offsets.get(kind, "b_dec"))
    if kind not in ("AutoEncoderNew", "JumpReluAutoEncoder"):
        tensors["shift"] = tensors["offset"]
    if kind == "AutoEncoder":  # as its own loader does
        tensors |= _with_unit_decoder(tensors)
    if "BatchTopK" in kind or "JumpRelu" in kind:
        tensors["threshold"] = weights.pop("threshold").clamp(min=0)
    top = int(weights.get("k") or trainer["k"]) if kind == "AutoEncoderTopK" else None
    for unused in ("k", "threshold", "group_sizes"):
        weights.pop(unused, None)
    site = None
    stream = re.match(r"resid_(pre|mid|post)", trainer.get("submodule_name") or "")
    if stream and (config.get("buffer") or {}).get("io", "out") == "out":
        site = trained_sites.of_hook(f"blocks.{trainer['layer']}.hook_{stream[0]}")
    return Description(tensors=tensors, form=Form(top=top), site=site)


def _gated(encoder: Tensor, gate_bias: Tensor, bias: Tensor, log_gain: Tensor) -> Weights:
    """A gated encoder as a JumpReLU one: its gate opens where the magnitude passes a threshold."""
    gain = log_gain.exp()
    threshold = (bias - gain * gate_bias).clamp(min=0)
    return {"encoder": encoder * gain, "bias": bias, "threshold": threshold}


def _with_unit_decoder(tensors: dict[str, Any], block: int = 1) -> Weights:
    """The same function, with the lengths of the decoder's rows moved into the features."""
    lengths = tensors["decoder"].reshape(-1, block * tensors["decoder"].shape[1]).norm(dim=1)
    lengths = lengths.repeat_interleave(block)
    return {
        "encoder": tensors["encoder"] * lengths,
        "bias": tensors["bias"] * lengths,
        "decoder": tensors["decoder"] / lengths.masked_fill(lengths == 0, 1)[:, None],
    }


def _require_known(what: str, name: object, known: list[str]) -> None:
    if name not in known:
        raise StorageError(f"its {what} {name!r} is not supported. These are: {', '.join(known)}")
