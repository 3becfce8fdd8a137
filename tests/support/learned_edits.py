"""Learned edits with drawn weights, and their formulas by hand."""

import torch

import intervene as iv
from tests.support import zoo

SITE = iv.Site("block_output", layer=1, token=iv.Ends(1, 2))
TEXTS = ["the cat sat on the mat", "a dog ran", "big bird flew over", "cat"]
GREEDY = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}


class Gate(iv.Edit):
    def __init__(self, site):
        super().__init__(site)
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(zoo.WIDTH, zoo.WIDTH), torch.nn.Dropout())

    def forward(self, features):
        return features.mul_(2) + self.layers(features).tanh()


def formula(edit, free):
    """The edit from its published formula, on copies of its parameters, which go in `free`."""
    if isinstance(edit, iv.SteeringVector):
        free += [edit.vector.detach().clone().requires_grad_()]
        return lambda h: h + free[0]
    free += [x.detach().clone().requires_grad_() for x in (edit.directions, edit.weight, edit.bias)]

    def change(h):
        q, r = torch.linalg.qr(free[0])
        rows = (q * r.diagonal().sign()).T
        inner = free[1] @ h + free[2] - (0 if type(edit) is iv.DiReFT else rows @ h)
        return h + rows.T @ inner

    return change


def by_hand(model, function, ids, tokens):
    def edit(x):
        rows = [function(h) if at in tokens else h for at, h in enumerate(x[0])]
        return torch.stack(rows)[None]

    with zoo.hooked(*zoo.place(model.net, "block_output", 1), edit):
        return model.net(torch.tensor([ids])).logits[0]


def made(kind, site=SITE, seed=0):
    if kind is iv.SteeringVector:
        edit = kind(site, zoo.WIDTH)
        edit.vector.data.normal_(generator=torch.Generator().manual_seed(seed))
        return edit
    edit = kind(site, zoo.WIDTH, rank=3, seed=seed)
    edit.directions.data += 0.1  # no longer orthonormal, as after a step of training
    return edit
