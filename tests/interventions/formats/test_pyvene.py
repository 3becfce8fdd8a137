"""pyvene's saves: against torch's own parametrisation, and against pyvene where it is installed."""

import json
import os

import pytest
import torch
import transformers
from torch import nn

import intervene as iv
from tests.support import zoo
from tests.support.moved_saves import moved

LOW_RANK, FULL = "LowRankRotatedSpaceIntervention", "RotatedSpaceIntervention"
BASE, SOURCE = ({"input_ids": ids} for ids in torch.arange(4, 14).view(2, 1, 5))


def save(folder, columns, kind=None, partition=None, component="block_output", count=1):
    """Write `count` interventions in pyvene's form, and return their matrices."""
    torch.manual_seed(0)
    kind, matrices = kind or (FULL if columns == zoo.WIDTH else LOW_RANK), []
    for n in range(count):
        layer = nn.Module()
        layer.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(zoo.WIDTH, columns)))
        matrices.append(moved(nn.utils.parametrizations.orthogonal(layer)).weight.detach())
        torch.save(layer.state_dict(prefix="rotate_layer."), folder / f"intkey_key#{n}.bin")
    config = {
        "sorted_keys": [f"key#{n}" for n in range(count)],
        "intervention_types": [f"<class 'pyvene.models.interventions.{kind}'>"] * count,
        "representations": [[1, component, "pos", 1, None, None, None, partition] + [None] * 6]
        * count,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return matrices


@pytest.mark.parametrize(
    ("columns", "partition", "subspaces", "expected"),
    [
        (3, None, None, {"0": [0, 1, 2]}),
        (4, [[1, 3]], None, {"0": [1, 2], "rest": [0, 3]}),
        (16, [[0, 3], [9, 4, 7]], None, {"0": [0, 1, 2], "1": [9, 4, 7]}),
        (16, None, {"X": slice(2, 4), "Y": [0]}, {"X": [2, 3], "Y": [0]}),
    ],
)
def test_swaps_match_hooks(tmp_path, columns, partition, subspaces, expected):
    (q,), net = save(tmp_path, columns, partition=partition), zoo.build("gpt2")
    alignment = iv.Alignment.from_pyvene(tmp_path, token=2, subspaces=subspaces)
    assert alignment.variables == tuple(expected)
    alignment.save_pretrained(tmp_path / "ours")
    alignment, where = (
        iv.Alignment.from_pretrained(tmp_path / "ours"),
        zoo.place(net, "block_output", 1),
    )
    for name, indices in expected.items():
        ours = iv.IntervenableModel(net)(BASE, alignment.swaps({name: SOURCE})).output.logits[0]
        theirs = zoo.swap_by_hand(net, where, BASE, [(SOURCE, q[:, indices])], 2)
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def test_several_interventions_each_take_a_token(tmp_path):
    matrices = save(tmp_path, 2, count=2)
    with pytest.raises(iv.InputError, match="its own token"):
        iv.Alignment.from_pyvene(tmp_path, token=1)
    alignment = iv.Alignment.from_pyvene(tmp_path, token={0: 1, 1: 3})
    assert (alignment.variables, [s.token for s in alignment.sites]) == (("0.0", "1.0"), [1, 3])
    torch.testing.assert_close([basis.matrix for _, basis in alignment.items()], matrices)


def test_a_link_across_sites_keeps_each_source(tmp_path):
    q, _ = save(tmp_path, 2, count=2)
    config = json.loads((tmp_path / "config.json").read_text())
    for fields in config["representations"]:
        fields[9] = 0
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "intkey_key#1.bin").write_bytes((tmp_path / "intkey_key#0.bin").read_bytes())
    assert iv.Alignment.from_pyvene(tmp_path, token=1).variables == ("0",)
    apart = iv.Alignment.from_pyvene(tmp_path, token={0: 1, 1: 3})
    assert [edit.site.token for edit in apart.swaps({"1.0": SOURCE})] == [3]
    torch.testing.assert_close([basis.matrix for _, basis in apart.items()], [q, q])
    with pytest.warns(UserWarning, match="give a dict"):
        iv.Alignment.from_pyvene(tmp_path, token=[1, 3])


def test_the_model_s_width_says_whether_tokens_are_joined(tmp_path):
    save(tmp_path, 2)
    model = iv.IntervenableModel(zoo.build("gpt2", hidden_size=8))
    assert iv.Alignment.from_pyvene(tmp_path, token=[1, 3], model=model).sites[0].across == "concat"
    with pytest.raises(iv.InputError, match="width 16, but .* has 1 x 8"):
        iv.Alignment.from_pyvene(tmp_path, token=3, model=model)


@pytest.mark.parametrize(
    ("component", "path", "side"),
    [
        ("attention_input", "attention", "input"),
        ("attention_value_output", "attention.output", "input"),
        ("attention_output", "attention", "output"),
        ("mlp_input", "intermediate", "input"),
        ("mlp_output", "output", "output"),
    ],
)
def test_esm_is_edited_where_pyvene_hooks_it(tmp_path, component, path, side):
    (q,) = save(tmp_path, 2, component=component)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.EsmConfig(
        vocab_size=20, hidden_size=zoo.WIDTH, pad_token_id=0, initializer_range=0.3, **sizes
    )
    net = transformers.EsmForMaskedLM(config).eval()
    module, seen = net.esm.encoder.layer[1].get_submodule(path), []

    def swap(values):
        x = values[0] if isinstance(values, tuple) else values
        seen.append(x := x.clone())
        x[:, 2] += (seen[0] - x)[:, 2] @ q @ q.T
        return (x, *values[1:]) if isinstance(values, tuple) else x

    hook = module.register_forward_pre_hook if side == "input" else module.register_forward_hook
    with torch.no_grad(), hook(lambda *args: swap(args[-1])):
        _, expected = net(**SOURCE), net(**BASE).logits
    model = iv.IntervenableModel(net)
    alignment = iv.Alignment.from_pyvene(tmp_path, token=2, model=model)
    torch.testing.assert_close(model(BASE, alignment.swaps({"0": SOURCE})).output.logits, expected)
    assert not torch.allclose(net(**BASE).logits, expected, atol=1e-3)


@pytest.mark.parametrize(("kind", "swapped"), [(FULL, 3), (LOW_RANK, zoo.WIDTH)])
def test_interchange_dim_binds_the_full_rotation_alone(tmp_path, kind, swapped):
    save(tmp_path, zoo.WIDTH, kind=kind)
    file = tmp_path / "intkey_key#0.bin"
    torch.save(torch.load(file) | {"interchange_dim": torch.tensor(3)}, file)
    ((_, basis),) = iv.Alignment.from_pyvene(tmp_path, token=0).items()
    assert basis["0"].encode(torch.zeros(zoo.WIDTH)).shape == (swapped,)


def test_chained_sources_and_sorted_keys_are_not_misread(tmp_path):
    save(tmp_path, 2, count=2)
    config = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps(config | {"mode": "serial"}))
    with pytest.warns(UserWarning, match="mode='serial'"):
        iv.Alignment.from_pyvene(tmp_path, token={0: 1, 1: 3})
    config["representations"][1][0] = 0
    keys = [f"layer_{n}_comp_block_output_unit_pos_nunit_1#0" for n in (0, 1)]
    file.write_text(json.dumps(config | {"sorted_keys": keys}))
    with pytest.raises(iv.StorageError, match="sorted apart"):
        iv.Alignment.from_pyvene(tmp_path, token=1)


class Code:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_pickled_code_does_not_run(tmp_path):
    save(tmp_path, 2)
    torch.save({"x": Code(tmp_path / "ran")}, tmp_path / "intkey_key#0.bin")
    with pytest.raises(iv.StorageError, match="more than tensors"):
        iv.Alignment.from_pyvene(tmp_path, token=0)
    assert not (tmp_path / "ran").exists()


def test_what_cannot_be_read_says_why(tmp_path):
    def fails(message):
        with pytest.raises(iv.StorageError, match=message):
            iv.Alignment.from_pyvene(tmp_path, token=0)

    fails("no config.json")
    save(tmp_path, 16, kind="BoundlessRotatedSpaceIntervention")
    fails("is a .*Boundless")
    save(tmp_path, 2, component="attention_weight")
    fails("'attention_weight', which is not read")
    save(tmp_path, 2)
    state = torch.load(file := tmp_path / "intkey_key#0.bin")
    state["rotate_layer.parametrizations.weight.original"] *= 0.99  # as weight decay does
    torch.save(state, file)
    fails("not orthonormal")
    file.write_bytes(file.read_bytes()[:200])
    fails("damaged")
    file.unlink()
    fails("is missing")


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize(
    "component",
    "block_input block_output mlp_input mlp_activation mlp_output attention_input attention_output "
    "attention_value_output query_output value_output".split(),
)
def test_against_pyvene_itself(tmp_path, family, component):
    pyvene = pytest.importorskip("pyvene")
    net = (
        zoo.build(family, head_dim=4, num_key_value_heads=4)
        if family != "gpt2"
        else zoo.build(family)
    )
    wanted = {"layer": 1, "component": component, "low_rank_dimension": 3}
    config = pyvene.IntervenableConfig([wanted], getattr(pyvene, LOW_RANK))
    theirs = pyvene.IntervenableModel(config, net)
    moved(next(iter(theirs.interventions.values())).rotate_layer)
    expected = theirs(BASE, [SOURCE], {"sources->base": 2})[1].logits
    theirs.save(str(tmp_path))
    theirs._cleanup_states()
    model = iv.IntervenableModel(net)
    alignment = iv.Alignment.from_pyvene(tmp_path, token=2, model=model)
    found = model(BASE, alignment.swaps({"0": SOURCE})).output.logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(net(**BASE).logits, expected, atol=1e-3)
