"""Each edit against its closed form, on a model that returns the site itself."""

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import align, both_paths, text_examples, wrap


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = nn.Identity()

    def forward(self, x, attention_mask=None):
        return self.h(x)


MODEL = iv.IntervenableModel(Echo())
H = iv.Site.module("h")
X, S = torch.randn(2, 3, 4, 6, generator=torch.Generator().manual_seed(0))


def edited(*edits, x=X):
    return MODEL(x, edits).output


@st.composite
def cases(draw):
    lengths = st.lists(st.integers(3, 5), min_size=3, max_size=3)
    return {
        "token": draw(
            st.sampled_from([0, -1, [2, 0], slice(1, 3), slice(-2, None), slice(0, 3, 2)])
        ),
        "dims": draw(st.sampled_from([None, [5, 0, 2], slice(1, 5), slice(None, None, 2)])),
        "across": draw(st.sampled_from(["each", "concat", "mean"])),
        "rows": draw(st.lists(st.booleans(), min_size=3, max_size=3)),
        "pads": [(draw(lengths), draw(st.booleans())) for _ in range(2)],
        "rotate": draw(st.booleans()),
        "seed": draw(st.integers(0, 1000)),
    }


@given(cases())
@settings(max_examples=300, derandomize=True, deadline=None)
@pytest.mark.filterwarnings("ignore:Left padding")
def test_any_swap_equals_a_loop_over_rows(case):
    values = torch.randn(2, 3, 5, 7, generator=torch.Generator().manual_seed(case["seed"]))
    masks = [torch.arange(5) < torch.tensor(lengths)[:, None] for lengths, _ in case["pads"]]
    masks = [m.flip(1) if left else m for m, (_, left) in zip(masks, case["pads"], strict=True)]
    dims = torch.arange(7)[slice(None) if case["dims"] is None else case["dims"]]
    count = torch.arange(5)[case["token"]].numel()
    width = len(dims) * (count if case["across"] == "concat" else 1)
    rotation = iv.Rotation(width, {"X": 2}, seed=case["seed"])
    projector = rotation.matrix @ rotation.matrix.T if case["rotate"] else torch.eye(width)

    expected, touched = values[0].clone(), torch.zeros(3, 5, 7, dtype=torch.bool)
    for row in torch.arange(3)[case["rows"]]:
        here, there = (mask[row].nonzero()[:, 0][case["token"]].reshape(-1, 1) for mask in masks)
        h, s = values[0, row][here, dims], values[1, row][there, dims]
        s = s.mean(0) if case["across"] == "mean" else s
        expected[row][here, dims] = h + ((s - h).reshape(-1, width) @ projector).reshape(h.shape)
        touched[row][here, dims] = True

    site = iv.Site.module("h", token=case["token"], dims=case["dims"], across=case["across"])
    subspace = rotation["X"] if case["rotate"] else None
    swap = iv.Swap(site, (values[1], masks[1]), subspace=subspace, rows=case["rows"])
    found = edited(swap, x=(values[0], masks[0]))
    assert_close(found, expected)
    assert torch.equal(found[~touched], values[0][~touched])


VECTOR = torch.tensor([1.0, -2.0])
KINDS = {
    "swap": (lambda **o: iv.Swap(H, S, **o), lambda f, s: s),
    "set": (lambda **o: iv.Set(H, VECTOR, **o), lambda f, s: VECTOR.expand_as(f)),
    "add": (lambda **o: iv.Add(H, VECTOR, scale=3, **o), lambda f, s: f + 3 * VECTOR),
    "zero": (lambda **o: iv.Zero(H, **o), lambda f, s: 0 * f),
    "mean": (lambda **o: iv.Mean(H, S[:2], **o), lambda f, s: s[:2].mean((0, 1)).expand_as(f)),
    "own mean": (lambda **o: iv.Mean(H, **o), lambda f, s: f.mean((0, 1)).expand_as(f)),
    "apply": (lambda **o: iv.Apply(H, torch.Tensor.sin_, **o), lambda f, s: f.sin()),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("basis", ["neurons", "rotation", "full"])
def test_every_edit_in_every_basis(kind, basis):
    sizes = {"X": 1, "Y": 2}
    if basis == "neurons":
        chosen, q = iv.Neurons(6, sizes), torch.eye(6)[:, 1:3]
    else:
        chosen = iv.Rotation(6, sizes, seed=0, full=basis == "full")
        q = chosen.matrix[:, 1:3]
    make, formula = KINDS[kind]
    assert_close(edited(make(subspace=chosen["Y"])), X + (formula(X @ q, S @ q) - X @ q) @ q.T)


@pytest.mark.parametrize("across", ["each", "mean"])
@pytest.mark.parametrize("kind", ["swap", "set", "add", "zero", "mean", "noise", "apply"])
def test_gradients_of_every_edit(kind, across):
    rotation = iv.Rotation(6, {"X": 2}, seed=0).double()
    site = iv.Site.module("h", token=slice(1, None), across=across)
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0]])

    def function(x, source, vector, weight):
        options = {"subspace": rotation["X"], "rows": [0, 1]}
        edit = {
            "swap": iv.Swap(site, (source, mask), **options),
            "set": iv.Set(site, vector, **options),
            "add": iv.Add(site, vector, scale=vector[0], **options),
            "zero": iv.Zero(site, **options),
            "mean": iv.Mean(site, (source, mask), **options),
            "noise": iv.Noise(site, vector[0], seed=0, **options),
            "apply": iv.Apply(site, lambda f: f * vector / f.norm(dim=-1, keepdim=True), **options),
        }[kind]
        return edited(edit, x=(x, mask))

    inputs = [value.double().requires_grad_() for value in (X, S, VECTOR)]
    assert torch.autograd.gradcheck(function, (*inputs, rotation.weight), fast_mode=True)


def test_noise():
    x = torch.ones(50, 40, 30)
    noise = edited(iv.Noise(H, 0.5, seed=1), x=x) - x
    assert abs(noise.mean()) < 0.01
    assert abs(noise.std() - 0.5) < 0.01
    assert torch.equal(edited(iv.Noise(H, 0.5, seed=1), x=x) - x, noise)
    assert not torch.equal(edited(iv.Noise(H, 0.5, seed=2), x=x) - x, noise)
    assert not torch.equal(edited(iv.Noise(H)), edited(iv.Noise(H)))


def test_mean_ignores_padding():
    reference = (torch.tensor([[[1.0], [2.0]], [[6.0], [99.0]]]), torch.tensor([[1, 1], [1, 0]]))
    assert edited(iv.Mean(H, reference), x=torch.zeros(1, 1, 1)).item() == 3


def test_edits_apply_in_order_and_reads_see_them():
    result = MODEL(X, [iv.Set(H, 1), iv.Add(H, 2), iv.Apply(H, torch.square)], read={"h": H})
    assert (result.output == 9).all()
    assert (result.reads["h"] == 9).all()
    assert (edited(iv.Add(H, 2), iv.Set(H, 1)) == 1).all()


def test_value_shapes():
    assert torch.equal(edited(iv.Set(H, S[:, 0])), S[:, :1].expand_as(X))
    assert torch.equal(edited(iv.Set(H, S[:1])), S[:1].expand_as(X))
    assert torch.equal(edited(iv.Set(H, S[:, 0]), x=X[:, 0]), S[:, 0])
    assert torch.equal(edited(iv.Swap(H, S[:1])), S[:1].expand_as(X))


@pytest.mark.parametrize(
    ("across", "shape"), [("each", (2, 6)), ("concat", (1, 12)), ("mean", (1, 6))]
)
def test_setting_a_read_is_a_swap(across, shape):
    site = iv.Site.module("h", token=[1, 3], across=across)
    read = MODEL(S, read={"h": site}).reads["h"]
    assert read.shape == (3, *shape)
    assert torch.equal(edited(iv.Set(site, read)), edited(iv.Swap(site, S)))


def test_ragged_reads_end_in_zeros():
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0]])
    result = MODEL((X, mask), read={"h": H})
    assert torch.equal(result.reads["h"], X * mask[..., None])
    assert result.counts["h"].tolist() == [4, 2, 3]


def test_source_site():
    here, there = (
        iv.Site.module("h", token=0, dims=[0, 1]),
        iv.Site.module("h", token=3, dims=[5, 4]),
    )
    expected = X.clone()
    expected[:, 0, :2] = S[:, 3, [5, 4]]
    assert torch.equal(edited(iv.Swap(here, S, source_site=there)), expected)


def test_a_users_own_coordinates():
    class Logarithm:
        def encode(self, x):
            return x.log()

        def update(self, x, features):
            return features.exp()

    assert_close(edited(iv.Add(H, 1.0, subspace=Logarithm()), x=X.abs()), X.abs() * torch.e)


def test_a_source_runs_once_and_stops_after_its_last_site():
    model, calls = wrap("gpt2"), []
    for layer, block in enumerate(model.net.transformer.h):
        block.register_forward_pre_hook(lambda module, args, layer=layer: calls.append(layer))
    sites = [iv.Site("mlp_output", layer=layer, token=-1) for layer in (1, 0)]
    edits = [iv.Swap(site, list(zoo.OTHERS)) for site in sites] + [iv.Swap(sites[1], "the cat")]
    model(zoo.TEXTS, edits)
    assert calls == [0, 1, 0, 0, 1, 2]


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_self_swaps_and_other_rows_are_bit_identical(family):
    model, site = wrap(family), iv.Site("block_output", layer=0, token=-1)
    subspace = iv.Rotation(zoo.WIDTH, {"X": 3}, seed=0)["X"]
    clean = model(zoo.TEXTS).output.logits
    assert torch.equal(
        model(zoo.TEXTS, [iv.Swap(site, zoo.TEXTS, subspace=subspace)]).output.logits, clean
    )
    swap = iv.Swap(site, zoo.OTHERS, subspace=subspace, rows=torch.tensor([False, True, False]))
    logits = model(zoo.TEXTS, [swap]).output.logits
    assert [torch.equal(a, b) for a, b in zip(logits, clean, strict=True)] == [True, False, True]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: iv.Swap(H, S[:2]), "has 2 rows and the base has 3"),
        (lambda: iv.Swap(H, S[:, :2]), "4 tokens in the base and 2 in the source"),
        (lambda: iv.Swap(H, S[..., :2]), "source has width 2"),
        (lambda: iv.Swap(iv.Site.module("h", across="concat"), S[:, :2]), "joins 4 tokens"),
        (lambda: iv.Swap(iv.Site.module("h", token=3), S[:, :2]), "In a source run.*out of range"),
        (lambda: iv.Swap(H, None), "The source for"),
        (lambda: iv.Swap(S, H), "must be a Site"),
        (lambda: iv.Set(H, torch.ones(4, 6)), r"shape \[4, 6\]"),
        (lambda: iv.Add(H, torch.ones(1)), "width 6"),
        (lambda: iv.Add(H, "text"), "must be a tensor or a number"),
        (lambda: iv.Zero(H, subspace=iv.Rotation(5, {"X": 1})), "basis has width 5"),
        (lambda: iv.Zero(H, subspace=iv.Neurons(5, {"X": 1})), "basis has width 5"),
        (lambda: iv.Zero(H, subspace=torch.eye(6)), "from_matrix"),
        (lambda: iv.Zero(H, rows=[True]), "1 entries, but the batch has 3"),
        (lambda: iv.Zero(H, rows=[3]), "out of range in a batch of 3"),
        (lambda: iv.Zero(H, rows=[1, 0, 1]), "For a mask, use booleans"),
        (lambda: iv.Zero(H, rows=torch.tensor([1, 0, 0])), "mask or indices"),
        (lambda: iv.Mean(iv.Site.module("h", token=0), rows=[0]), "would change nothing"),
        (lambda: iv.Noise(H, -1), "must not be negative"),
        (lambda: iv.Apply(H, lambda f: None), "not NoneType"),
        (lambda: iv.Apply(H, lambda f: f[0]), r"not \[4, 6\]"),
    ],
)
def test_bad_edits(make, message):
    with pytest.raises(iv.InterveneError, match=message):
        edited(make())


def test_concatenated_rows_of_unlike_length_are_padded_with_zeros():
    model = wrap("bert")
    site = iv.Site("block_output", layer=1, across="concat", pad_to=10)
    rotation, where = iv.Rotation(160, {"X": 3}, seed=0), zoo.place(model.net, "block_output", 1)
    result = model(zoo.TEXTS, [iv.Swap(site, zoo.OTHERS, subspace=rotation)], read={"h": site})
    assert result.reads["h"].shape == (3, 1, 160)
    for logits, *texts in zip(result.output.logits, zoo.TEXTS, zoo.OTHERS, strict=True):
        base, source = (model.tokenizer(text, return_tensors="pt") for text in texts)
        h, s = (zoo.activation(model.net, where, x).flatten() for x in (base, source))
        q = rotation.matrix
        new = h + q[: len(h)] @ (s @ q[: len(s)] - h @ q[: len(h)])
        with zoo.hooked(*where, lambda x, new=new: new.view_as(x)):
            torch.testing.assert_close(logits, zoo.call(model.net, base)[0], atol=1e-4, rtol=1e-4)
    assert not both_paths(model, align(site, width=160), text_examples()).plan.fallbacks

    short = iv.Site("block_output", layer=1, across="concat", pad_to=7)
    with pytest.raises(iv.SiteError, match="selects 8 tokens, more than pad_to=7"):
        model(zoo.TEXTS, [iv.Zero(short)])
    with pytest.raises(iv.SiteError, match=r"tokens in train\[\d\].*more than pad_to"):
        both_paths(model, align(short, width=112), text_examples())
    with pytest.raises(iv.SiteError, match="pad_to= needs across='concat'"):
        iv.Site("block_output", layer=1, pad_to=7)
