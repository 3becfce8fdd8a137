"""Edge patching with hand-written hooks, on one unpadded prompt. Nothing here uses the library."""

import re

import torch

from tests.support import families
from tests.support.families import HEADS, WIDTH

# The norms before the attention and before the MLP, and whether the two run side by side.
LLAMA = ("input_layernorm", "post_attention_layernorm", False)
GEMMA = ("input_layernorm", "pre_feedforward_layernorm", False)
NORMS = {
    "gpt2": ("ln_1", "ln_2", False),
    "gpt_neox": ("input_layernorm", "post_attention_layernorm", True),
    "gptj": ("ln_1", "ln_1", True),
    "opt": ("self_attn_layer_norm", "final_layer_norm", False),
    "bloom": LLAMA,
    "llama": LLAMA,
    "qwen3": LLAMA,
    "phi3": LLAMA,
    "gemma2": GEMMA,
}


def build(name, **options):
    """A model whose norms and biases are not those of an initialisation."""
    net = families.build(name, **options).requires_grad_(False)
    for parameter in net.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return net


def ungrouped(name, net):
    """The same function, as a model in which each query head has its own keys and values."""
    if "num_key_value_heads" not in families.FAMILIES[name].options:
        return net
    twin, state = build(name, num_key_value_heads=HEADS), net.state_dict()
    for key, weight in state.items():
        heads = weight.unflatten(0, (-1, 8)) if re.search("(k|v|qkv)_proj", key) else None
        if "qkv_proj" in key:
            state[key] = heads[[0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 7, 7]].flatten(0, 1)
        elif heads is not None:
            state[key] = heads[[0, 0, 1, 1]].flatten(0, 1)
    twin.load_state_dict(state)
    return twin


class Model:
    def __init__(self, name, net):
        self.name, self.net = name, ungrouped(name, net)
        (self.stack,) = families.FAMILIES[name].stacks

    def place(self, component, layer):
        return families.places(self.net, self.stack, layer)[component]

    def at(self, component, layer, ids):
        """`[1, tokens, heads, size]`."""
        seen = []
        with families.hooked(self.place(component, layer), seen.append, rows=1):
            self.net(ids[None])
        return seen[0]

    def stream(self, component, layer, ids):
        return self.at(component, layer, ids)[:, :, 0]

    def moved(self, writer, base, source, amount):
        """What the stream gains when `writer` goes `amount` of the way to its source's output."""
        if writer[0] != "a":
            where = ("block_input", 0) if writer == "input" else ("mlp_output", int(writer[1:]))
            return amount * (self.stream(*where, source) - self.stream(*where, base))
        layer, head = map(int, re.findall(r"\d+", writer))
        here, there = (self.at("head_output", layer, ids) for ids in (base, source))
        mixed = here + amount * (there - here) * (torch.arange(HEADS) == head)[:, None]
        out = self.place("head_output", layer).module
        norm = self.place("attention_output", layer).module if self.stack.norms else lambda x: x
        return norm(out(mixed.flatten(2))) - norm(out(here.flatten(2)))

    def logits(self, reader, base, change):
        """The last token's logits, when `reader` alone sees the stream plus `change`."""
        if reader == "logits":
            place, edit = self.place("block_output", 2), lambda x: x.add_(change[:, :, None])
        else:
            layer, *head = map(int, re.findall(r"\d+", reader))
            block, stream = self.place("block_input", layer).module, change
            first, second, is_parallel = NORMS[self.name]
            stream = stream + self.stream("block_input", layer, base)
            if head:
                kind = {"q": "query", "k": "key", "v": "value"}[reader[-2]]
                place = self.place(f"{kind}_output", layer)
                new = place.split(place.module(block.get_submodule(first)(stream)))[:, :, head[0]]
                edit = lambda x: x[:, :, head[0]].copy_(new)  # noqa: E731
            else:
                if not is_parallel:
                    stream = stream + self.stream("attention_output", layer, base)
                new = block.get_submodule(second)(stream).view(1, -1, 1, WIDTH)
                place, edit = self.place("mlp_input", layer), lambda x: x.copy_(new)
        with families.hooked(place, edit, rows=1):
            return self.net(base[None]).logits[0, -1]

    def effect(self, edge, example, amount=1.0):
        """The change in the logit difference."""
        base, source = example.base, example.sources["X"]
        writer, reader = edge.split("->")
        after = self.logits(reader, base, self.moved(writer, base, source, amount))
        return difference(after, example) - difference(self.net(base[None]).logits[0, -1], example)

    def slope(self, edge, example):
        amount = torch.zeros((), requires_grad=True)
        return torch.autograd.grad(self.effect(edge, example, amount), amount)[0]


def difference(logits, example):
    return logits[example.label] - logits[example.base_label]
