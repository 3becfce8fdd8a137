"""Tiny models, and hand-written hooks to test against. Nothing here uses the library.

Batch (3), tokens (up to 7), heads (4), width (16) and inner width (24) all differ.
"""

import contextlib

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

WIDTH, INNER, LAYERS, CLASSES = 16, 24, 3, 5
FAMILIES = ["gpt2", "llama", "bert", "roberta"]
WORDS = (
    "[UNK] [PAD] [CLS] [SEP] the a cat dog bird sat ran flew on under over mat tree house "
    "red blue big small not and . play ##ing ##ed cats"
).split()
TEXTS = ["the cat sat on the mat", "a dog ran", "big bird flew over"]
OTHERS = ["a red dog", "the small bird sat under a tree", "blue cat ran ."]
COMPONENTS = [
    "block_input",
    "attention_input",
    "attention_output",
    "mlp_input",
    "mlp_activation",
    "mlp_output",
    "block_output",
]


def tokenizer(special=False, **options):
    vocab = {word: index for index, word in enumerate(WORDS)}
    core = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    if special:
        core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    options = {"pad_token": "[PAD]", "sep_token": "[SEP]", **options}
    options.setdefault("model_input_names", ["input_ids", "attention_mask"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options)


def build(family, *, classifier=None, **options):
    """A random model in evaluation mode, with weights large enough for edits to show."""
    torch.manual_seed(0)
    settings = {
        "vocab_size": len(WORDS),
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "n_inner" if family == "gpt2" else "intermediate_size": INNER,
        "max_position_embeddings": 20,
        "initializer_range": 0.3,
        "pad_token_id": 1,
        "bos_token_id": 2,
        "eos_token_id": 3,
        "id2label": dict(enumerate(["no", "yes", "maybe", "never", "always"])),
    }
    if family not in ("gpt2", "bert", "roberta"):
        settings |= {"num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(family, **settings | options)
    if classifier or (classifier is None and family in ("bert", "roberta")):
        return transformers.AutoModelForSequenceClassification.from_config(config).eval()
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(6, WIDTH),
        nn.ReLU(inplace=True),
        nn.Linear(WIDTH, WIDTH),
        nn.Tanh(),
        nn.Linear(WIDTH, CLASSES),
    )


def place(net, component, layer):
    """The module and side of a component, where possible by another route than the library's."""
    family = net.config.model_type
    if family == "gpt2":
        block, embedding = net.transformer.h[layer or 0], net.transformer.drop
        parts = (block.ln_1, block.attn.c_proj, block.ln_2, block.mlp.act, block.mlp.c_proj)
    elif family == "llama":
        block, embedding = net.model.layers[layer or 0], net.model.embed_tokens
        norms = block.input_layernorm, block.post_attention_layernorm
        parts = (norms[0], block.self_attn.o_proj, norms[1], None, block.mlp.down_proj)
    else:
        block, embedding = net.base_model.encoder.layer[layer or 0], net.base_model.embeddings
        parts = (None, block.attention.output.dense, None, block.intermediate, block.output.dense)
    outputs = dict(zip(COMPONENTS[1:], (*parts, block), strict=True), embedding_output=embedding)
    if outputs.get(component) is not None:
        return outputs[component], "output"
    inputs = {
        "block_input": "",
        "attention_input": "attention.self",
        "mlp_input": "intermediate.dense",
        "mlp_activation": "mlp.down_proj",
    }
    return block.get_submodule(inputs[component]), "input"


@contextlib.contextmanager
def hooked(module, side, function):
    if side == "output":
        handle = module.register_forward_hook(lambda m, args, out: function(out))
    else:
        handle = module.register_forward_pre_hook(lambda m, args: (function(args[0]), *args[1:]))
    with handle:
        yield


def call(net, x):
    return net(**x).logits if hasattr(x, "keys") else net(x)


def activation(net, where, x):
    seen = []
    with hooked(*where, lambda h: seen.append(h.clone()) or h):
        call(net, x)
    return seen[0]


def swap_by_hand(net, where, base, swaps, token=None):
    """The logits of one unpadded row, after h + (s - h) Q Q^T for each (source, Q) of `swaps`."""
    index = (0,) if token is None else (0, token)
    values = [(activation(net, where, source)[index], q) for source, q in swaps]

    def edit(h):
        new = h.clone()
        for value, q in values:
            new[index] = new[index] + (value - h[index]) @ q @ q.T
        return new

    with hooked(*where, edit):
        return call(net, base)[0]


def state_of(net):
    """All that a call must leave as it found it."""
    return [
        (
            module.training,
            getattr(module, "gradient_checkpointing", None),
            vars(module).get("forward"),
            list(module._forward_hooks),
            list(module._forward_pre_hooks),
            [
                (p.requires_grad, p.grad is None, p.dtype, p.is_meta or p.detach().tolist())
                for p in module.parameters(recurse=False)
            ],
        )
        for module in net.modules()
    ]
