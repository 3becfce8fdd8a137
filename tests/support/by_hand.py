"""Edits, knockouts and generation on one unpadded row, with hooks and no cache."""

import contextlib

import torch

from tests.support import zoo

TOKENIZER = zoo.tokenizer()


def ids_of(text):
    return torch.tensor([TOKENIZER.encode(text)])


def editing(net, component, layer, change):
    """Within the block, `change` works in place on a copy of the row's `[tokens, width]`."""

    def edit(hidden):
        hidden = hidden.clone()
        change(hidden[0])
        return hidden

    return zoo.hooked(*zoo.place(net, component, layer), edit)


def read(net, component, layer, text):
    return zoo.activation(net, zoo.place(net, component, layer), {"input_ids": ids_of(text)})[0]


@contextlib.contextmanager
def masking(attentions, mask_pairs):
    """`mask_pairs` sets entries of `[heads, queries, keys]` to true, in each eager attention."""

    def add_mask(module, args, kwargs):
        hidden = args[0] if args else kwargs["hidden_states"]
        count = hidden.shape[1]
        blocked = ~torch.ones(4, count, count, dtype=torch.bool).tril()
        mask_pairs(blocked)
        mask = torch.zeros(blocked.shape).masked_fill(blocked, -torch.inf)[None]
        given = kwargs.get("attention_mask")
        return args, kwargs | {"attention_mask": mask if given is None else mask + given}

    with contextlib.ExitStack() as stack:
        for attention in attentions:
            stack.enter_context(attention.register_forward_pre_hook(add_mask, with_kwargs=True))
        yield


@torch.no_grad()
def last_logits(net, text):
    return net(ids_of(text)).logits[0, -1]


@torch.no_grad()
def new_ids(net, text, count):
    ids = ids_of(text)
    start = ids.shape[1]
    while ids.shape[1] < start + count and (ids.shape[1] == start or ids[0, -1] != 3):
        ids = torch.cat([ids, net(ids, use_cache=False).logits[:, -1:].argmax(2)], dim=1)
    return ids[0, start:].tolist()


def written(net, text, count):
    """The greedy continuation, as text."""
    before = TOKENIZER.decode(ids_of(text)[0], skip_special_tokens=True)
    ids = ids_of(text)[0].tolist() + new_ids(net, text, count)
    return TOKENIZER.decode(ids, skip_special_tokens=True)[len(before) :]
