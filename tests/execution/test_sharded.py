"""Models that are divided among processes, against whole ones. Run as a script, this is one."""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import intervene as iv

pytestmark = pytest.mark.slow
SHAPE = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
FAMILIES = {"llama": {}, "qwen3": {"head_dim": 8}, "mixtral": {"num_local_experts": 4}}
FAMILIES["qwen2"] = {"num_key_value_heads": 1}  # which both processes then hold
FAMILIES["phi3"] = {"pad_token_id": 0, "eos_token_id": 1}  # with fused projections
QUIET = {"progress": False}


def pairs(count, seed):
    ids = torch.randint(4, 40, (count, 2, 6), generator=torch.Generator().manual_seed(seed))
    ids[:, 1, 3:] = ids[:, 0, 3:]
    return [
        iv.Example(b, {"X": s}, 5 + i % 2, base_label=6 - i % 2) for i, (b, s) in enumerate(ids)
    ]


def results(net, out, *, is_thorough):
    """Numbers from each kind of call. What has no seed must follow the first process."""
    model, train, test = iv.IntervenableModel(net), pairs(12, 0), pairs(6, 1)
    base, source = (torch.stack(x) for x in zip(*((e.base, e.sources["X"]) for e in test)))  # noqa: B905
    found = {}
    sites = [iv.Site(name, layer=0, head=-1, token=2) for name in ("query_output", "value_output")]
    sites += [iv.Site("head_output", layer=0, head=3), iv.Site("attention_output", layer=0)]
    sites += [iv.Site("mlp_input", layer=0, token=[1, -1])]
    for site in sites:
        vector = torch.zeros((), requires_grad=True)
        edits = [iv.Swap(site, source), iv.Add(site, vector), iv.Noise(site, 0.1)]
        logits = model(base, edits).output.logits
        found[repr(site)] = logits.detach(), torch.autograd.grad(logits[:, -1, 5].sum(), vector)
    start = iv.Alignment({sites[2]: iv.Rotation(8, {"X": 2})})
    fit = iv.train_das(model, start, train, epochs=2, batch_size=6, **QUIET)
    found["fit"] = fit.losses, len(fit.plan.fallbacks), "reuse_prefix" in fit.plan.shortcuts
    heads = iv.patch_heads(model, test, token=-2, **QUIET)
    reft = iv.LoReFT(iv.Site("head_output", layer=0, token=-1), 32, 2, seed=0)
    prompts = [iv.Example(example.base, {}, example.label) for example in train]
    tuned = iv.train(model, reft, prompts, epochs=2, **QUIET)
    written = model.generate(base, tuned.intervention, max_new_tokens=6, do_sample=True).tokens
    found["others"] = heads.values, tuned.losses, written
    if is_thorough:
        options = {"epochs": 2, "ranks": 1, "metric": "probability", "out": out, **QUIET}
        for name in "located", "resumed":
            located = iv.locate(model, train, test, **options)
            rows = located.screen.rows + located.rows + located.audits["natural"].rows
            found[name] = [row["value"] for row in rows]
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 0:
            iv.report(located, f"{out}.html")  # it must not wait for the others
    found["sample of weights"] = model._identity.weights
    found["trainable"] = sum(weight.requires_grad for weight in net.parameters())
    return found


def by_transformers(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.num_key_value_heads == 1:
        shared = {f"layers.*.self_attn.{name}_proj": "unit_colwise" for name in "kv"}
        config.base_model_tp_plan = config.base_model_tp_plan | shared
    return transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, tp_plan="auto")


def by_torch(folder, mesh=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    net, mesh = whole(folder), mesh or init_device_mesh("cpu", (2,))
    plan = {f"self_attn.{name}_proj": parallel.ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": parallel.ColwiseParallel() for name in ("gate", "up")}
    plan |= {name: parallel.RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for block in net.model.layers:
        parallel.parallelize_module(block, mesh, plan)
    return net


def by_fsdp(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    net, mesh = whole(folder), init_device_mesh("cpu", (2,))
    for module in (*net.model.layers, net):
        fully_shard(module, mesh=mesh)
    return net


def whole(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


CASES = {f"tp_plan, {family}": (by_transformers, family) for family in FAMILIES}
CASES |= {"parallelize_module": (by_torch, "llama"), "fsdp": (by_fsdp, "llama")}


def refusals(folder):
    model, messages = iv.IntervenableModel(by_transformers(folder)), []
    inner = iv.Site.module("model.layers.0.mlp.act_fn"), iv.Site("attention_weights", layer=0)
    calls = [lambda site=site: model(pairs(1, 0)[0].base[None], iv.Zero(site)) for site in inner]
    for call in (*calls, lambda: iv.patch_edges(model, pairs(2, 0), **QUIET)):
        with pytest.raises(iv.SiteError) as error:
            call()
        messages.append(str(error.value))
    torch.manual_seed(torch.distributed.get_rank())
    unseeded = iv.Alignment({iv.Site("block_output", layer=0): iv.Rotation(32, {"X": 2})})
    base = pairs(1, 0)[0].base[None]
    with pytest.raises(iv.InputError, match="other values in each process"):
        model(base, unseeded.swaps({"X": base}))
    with pytest.raises(iv.InputError, match="other values in each process"):
        iv.evaluate(model, unseeded, pairs(2, 0), **QUIET)
    return messages


def tokens_gathered(folder):
    """The number of tokens in each message that carries neurons, for a swap at one token."""
    from torch.distributed.tensor import DTensor

    model, counts, gather = iv.IntervenableModel(by_torch(folder)), [], DTensor.full_tensor

    def counted(tensor, **options):
        if tensor.shape[-1] == SHAPE["intermediate_size"]:
            counts.append(tensor.shape[:-1].numel())
        return gather(tensor, **options)

    base, source = torch.randint(4, 40, (2, 3, 6), generator=torch.Generator().manual_seed(0))
    with mock.patch.object(DTensor, "full_tensor", counted):
        model(base, iv.Swap(iv.Site("mlp_activation", layer=0, token=2), source))
    return counts


def work(folder):
    warnings.simplefilter("ignore")
    torch.distributed.init_process_group("gloo")
    rank, found = torch.distributed.get_rank(), {}
    for name, (load, family) in CASES.items():
        net = load(folder / family)
        torch.manual_seed(rank)
        found[name] = results(net, folder / "out" / name, is_thorough=family == "llama")
    found["refusals"] = refusals(folder / "llama")
    found["tokens gathered"] = tokens_gathered(folder / "llama")
    torch.save(found, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    for family, options in FAMILIES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SHAPE | options)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / family)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [*launcher, "--local_addr=127.0.0.1", __file__, str(folder)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


def test_each_of_two_processes_gives_what_one_gives(folder):
    by_rank = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    for name, (_, family) in CASES.items():
        net = whole(folder / family)
        torch.manual_seed(0)
        expected = results(net, None, is_thorough=family == "llama")
        assert by_rank[0][name].pop("sample of weights") == expected.pop("sample of weights")
        del by_rank[1][name]["sample of weights"]  # only the first process has that part
        for found in by_rank:
            assert_close(found[name], expected, atol=1e-3, rtol=1e-3, msg=lambda x, n=name: n + x)
    inner, weights, edges = by_rank[0]["refusals"]
    assert "only a part of this activation" in inner
    assert "only a part of this activation" in weights
    assert "use patch_heads" in edges
    assert by_rank[0]["tokens gathered"] == [3, 3]  # one of each row, in the source and the base


if __name__ == "__main__":
    work(Path(sys.argv[1]))
