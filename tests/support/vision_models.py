"""Tiny vision-language models of several families, with their inputs built by hand."""

import functools

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import zoo

IMAGE, START, END = len(zoo.WORDS), len(zoo.WORDS) + 1, len(zoo.WORDS) + 2
VOCABULARY = IMAGE + 8
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 4, "head_dim": 8}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 24}
TEXT |= {"initializer_range": 0.3, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
TOWER = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2, "image_size": 8}
TOWER |= {"num_attention_heads": 2, "patch_size": 2, "initializer_range": 0.3}
AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
QWEN = {"depth": 2, "hidden_size": 16, "intermediate_size": 20, "num_heads": 2, "patch_size": 2}
QWEN |= {"out_hidden_size": 16, "temporal_patch_size": 1, "initializer_range": 0.3}
MARKS = {"vision_start_token_id": START, "vision_end_token_id": END, "video_token_id": END + 1}
CONFIGS = {
    "llava": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": TOWER | {"model_type": "clip_vision_model", "patch_size": 4},
        "vision_feature_layer": -1,
    },
    "gemma3": {"text_config": TEXT, "vision_config": TOWER, "mm_tokens_per_image": 4},
    "idefics3": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER},
    "paligemma": {
        "text_config": TEXT | {"model_type": "gemma"},
        "vision_config": TOWER | {"model_type": "siglip_vision_model", "patch_size": 4},
        "projection_dim": 16,
    },
    "qwen2_5_vl": {"text_config": TEXT | AXES, "vision_config": QWEN | {"window_size": 8}, **MARKS},
    "qwen3_vl": {
        "text_config": TEXT | AXES,
        "vision_config": QWEN | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        **MARKS,
    },
}
# The paths of the language model's blocks, the tower's blocks and the connector.
LLAVA = "language_model.layers", "vision_tower.encoder.layers", "multi_modal_projector"
PATHS = dict.fromkeys(CONFIGS, LLAVA)
PATHS["idefics3"] = "text_model.layers", "vision_model.encoder.layers", "connector"
PATHS["qwen2_5_vl"] = PATHS["qwen3_vl"] = "language_model.layers", "visual.blocks", "visual.merger"


def build(family):
    torch.manual_seed(0)
    key = "image_token_id" if family.startswith(("qwen", "idefics")) else "image_token_index"
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family], **{key: IMAGE})
    net = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in net.model.get_submodule(PATHS[family][2]).parameters():
        weight.data += 0.3 * torch.randn_like(weight)  # Gemma's connector starts at zero
    return net.requires_grad_(False)


def row(family, seeds, words=(7, 8, 9), wide=False):
    """A batch of one row, as the family's processor gives it, with an image for each seed."""
    ids, pixels, grids = [2, 5], [], []
    for seed in seeds:
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
        grids.append([1, 4, 6 if wide and family.startswith("qwen") else 4])
        ids += [START, *[IMAGE] * grids[-1][2], END]
        pixels.append(draw(4 * grids[-1][2], 12) if family.startswith("qwen") else draw(1, 3, 8, 8))
    ids = torch.tensor([[*ids, *words]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if family.startswith("qwen"):
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    elif family.endswith(("gemma", "gemma3")):
        inputs["token_type_ids"] = (ids == IMAGE).long() * (family == "gemma3")
    if seeds:
        inputs["pixel_values"] = (
            torch.cat(pixels)[None] if family == "idefics3" else torch.cat(pixels)
        )
    if seeds and family.startswith("qwen"):
        inputs["image_grid_thw"] = torch.tensor(grids)
    return inputs


def followed_by(family, inputs, token):
    """`inputs` with one token of an answer."""
    last = {"input_ids": token, "attention_mask": 1, "mm_token_type_ids": 0}
    last["token_type_ids"] = int(family == "paligemma")
    return {
        name: torch.cat([x, torch.tensor([[last[name]]])], 1) if name in last else x
        for name, x in inputs.items()
    }


def picture(seed, size=(8, 8)):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def processor():
    """LLaVA's own, for the tiny model."""
    tokenizer = zoo.tokenizer(bos_token="[CLS]", eos_token="[SEP]")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = (
        "{% for turn in messages %}{% for part in turn['content'] %}"
        "{{ '<image>' if part['type'] == 'image' else part['text'] }} "
        "{% endfor %}{% endfor %}{% if add_generation_prompt %}.{% endif %}"
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(
        images, tokenizer, patch_size=4, chat_template=template, **options
    )
