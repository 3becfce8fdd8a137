"""No cache and no resumed sweep outlives a change to what its results depend on."""

import copy
import dataclasses
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import intervene as iv
from intervene.execution.storage.fingerprint import ModelSnapshot
from tests.support import zoo
from tests.support.adapters import SITE, lora
from tests.support.helpers import align, tensor_examples, text_examples, train, wrap
from tests.support.sweeps import FIXTURE, saved_sweep, sweep

# The first example is short, so its logits show none of the changes below.
EXAMPLES = [iv.Example("a cat", {"X": "a dog", "Y": "a bird"}, 0), *text_examples(12)]


def adapted():
    net = lora(zoo.build("mistral", sliding_window=50).bfloat16())
    net.register_buffer("statistics", torch.ones(3))
    return iv.IntervenableModel(net, tokenizer=zoo.tokenizer())


def first_adapter(net):
    return next(module for module in net.modules() if hasattr(module, "lora_A"))


CHANGES = {
    "config.sliding_window": lambda net: setattr(net.config, "sliding_window", 4),
    "Linear.scaling": lambda net: first_adapter(net).scale_layer(1.001),
    "Linear._disable_adapters": lambda net: first_adapter(net).enable_adapters(False),
    "statistics": lambda net: net.statistics.mul_(2),
    "variance_epsilon": lambda net: setattr(net.model.model.norm, "variance_epsilon", 2e-6),
    "hooks and adapters": lambda net: net.model.model.norm.register_forward_hook(
        lambda _, args, out: out + (out.shape[1] > 2)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_noticed_everywhere(change, tmp_path):
    model, cache = adapted(), iv.Cache()
    sweep(model, EXAMPLES, layers=0, out=tmp_path)
    train(model, align(SITE), EXAMPLES, cache=cache)
    CHANGES[change](model.net)
    with pytest.raises(iv.StorageError, match=change):
        sweep(model, EXAMPLES, layers=0, out=tmp_path)
    shared, alone = (
        train(model, align(SITE), EXAMPLES, cache=given) for given in (cache, iv.Cache())
    )
    assert shared.losses == alone.losses


def test_what_a_hook_refers_to_counts_but_what_it_records_does_not(tmp_path):
    model, vector, probe, seen = adapted(), torch.ones(zoo.WIDTH), nn.Linear(1, 1), []

    def hook(module, args, output):
        seen.append(output)
        return output + (1e-4 * probe.weight[0] * vector).to(output)

    model.net.model.model.norm.register_forward_hook(hook)
    first = sweep(model, layers=0, out=tmp_path).rows
    assert sweep(model, layers=0, out=tmp_path).rows == first
    for name, tensor in (("vector", vector), ("probe", probe.weight.data)):
        tensor *= 2
        with pytest.raises(iv.StorageError, match=f"{name} .*norm has a forward hook"):
            sweep(model, layers=0, out=tmp_path)
        tensor /= 2


def test_a_modules_own_state_does_not_stop_a_resume(tmp_path):
    class Counting(nn.Sequential):
        calls, temperature = 0, 1.0

        def forward(self, x):
            self.calls, self.latest = self.calls + 1, x
            return super().forward(x) / self.temperature

    net = Counting(*zoo.mlp())
    net.temperature = 1.0

    def run():
        data, sites = tensor_examples(), [iv.Site.module("2")]
        return sweep(iv.IntervenableModel(net), data, data, sites=sites, out=tmp_path).rows

    assert run() == run()
    net.temperature = 1.000001
    with pytest.raises(iv.StorageError, match="Counting.temperature"):
        run()


def test_base_labels_count_where_the_loss_uses_them(tmp_path):
    def run(staying, **options):
        examples = [
            dataclasses.replace(e, base_label=e.label + (at >= staying))
            for at, e in enumerate(text_examples())
        ]
        return sweep(wrap("gpt2"), examples, layers=0, **options).rows

    assert run(2, out=tmp_path / "unused") == run(5, out=tmp_path / "unused")
    run(2, out=tmp_path, isolation=0.5)
    with pytest.raises(iv.StorageError, match="base labels"):
        run(5, out=tmp_path, isolation=0.5)


def test_autocast_counts(tmp_path):
    sweep(wrap("gpt2"), layers=0, out=tmp_path)
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(iv.StorageError, match="autocast"):
        sweep(wrap("gpt2"), layers=0, out=tmp_path)


def test_a_format_1_folder_gains_the_whole_fingerprint(tmp_path):
    folder = Path(shutil.copytree(FIXTURE, tmp_path / "sweep"))
    assert saved_sweep(folder).rows == saved_sweep(folder).rows
    content = json.loads((folder / "intervene.json").read_text())["content"]
    assert content["hooks and adapters"] == []
    assert "Linear.in_features" in content["settings"]


def neurons(dims):
    return iv.SteeringVector(SITE, 2, subspace=iv.Neurons(zoo.WIDTH, {"X": dims})["X"])


def frozen_rotation(seed):
    rotation = iv.Rotation(zoo.WIDTH, {"X": 2}, seed=seed).requires_grad_(False)
    return iv.SteeringVector(SITE, 2, subspace=rotation["X"])


class Scaled(iv.Edit):
    """Its constant shows in no output until it has trained."""

    def __init__(self, constant):
        super().__init__(SITE)
        self.vector, self._constant = nn.Parameter(torch.zeros(zoo.WIDTH)), constant

    def forward(self, features):
        return features + self._constant.scale * self.vector


EDITS = {
    "indices": lambda other: neurons([0, 1 + other]),
    "order": lambda other: neurons([other, 1 - other]),
    "rotation": frozen_rotation,
    "strength": lambda other: iv.Intervention([neurons([0, 1])]).scaled(1 + other),
    "constant": lambda other: Scaled(SimpleNamespace(scale=1 + other)),
    "tensor": lambda other: Scaled(SimpleNamespace(scale=torch.tensor(1 + other / 1000))),
}
TASKS = [dataclasses.replace(e, sources={}) for e in EXAMPLES[:4]]


@pytest.mark.parametrize("change", EDITS)
def test_all_of_an_edit_counts(change, tmp_path):
    def run(other):
        options = {"epochs": 1, "out": tmp_path, "progress": False}
        return iv.train(wrap("gpt2"), EDITS[change](other), TASKS, **options).losses

    assert run(0) == run(0)
    with pytest.raises(iv.StorageError, match="edits"):
        run(1)


LIMIT = 100


def closure(limit):
    return lambda logits, labels: logits.clamp(max=limit).mean(1)


def with_limit(logits, labels, limit=100):
    return logits.clamp(max=limit).mean(1)


def global_in_a_helper(logits, labels):
    return torch.stack([capped(row) for row in logits])


def capped(row):
    return row.clamp(max=LIMIT).mean()


class Capped(iv.Metric):
    def __init__(self, limit):
        self.options, self.calls = {"deep": [[{"limits": {limit}}]]}, []

    def __call__(self, output, batch):
        self.calls.append(len(batch))
        return output.clamp(max=max(self.options["deep"][0][0]["limits"])).mean(1)


# No limit is reached by the fixed inputs that a fingerprint tries a function on.
METRICS = {
    "closure": closure,
    "partial": lambda limit: partial(with_limit, limit=limit),
    "code": lambda limit: eval(f"lambda logits, labels: logits.clamp(max={limit}).mean(1)"),
    "global": lambda limit: global_in_a_helper,
    "attribute": Capped,
}


@pytest.mark.parametrize("change", METRICS)
def test_all_of_a_metric_counts(change, tmp_path, monkeypatch):
    def run(metric):
        data, sites = tensor_examples(), [iv.Site.module("2")]
        model = iv.IntervenableModel(zoo.mlp())
        return sweep(model, data, data, sites=sites, metric=metric, out=tmp_path).rows

    used = METRICS[change](100)
    assert run(used) == run(used) == run(METRICS[change](100))
    if change == "global":
        monkeypatch.setitem(globals(), "LIMIT", 200)
    with pytest.raises(iv.StorageError, match="metric"):
        run(METRICS[change](200))


def test_info_counts_by_its_value(tmp_path):
    def run(at):
        info = {"long": torch.eye(2000)[at], "object": Scaled(1)}
        data = [dataclasses.replace(e, info=info) for e in tensor_examples()]
        options = {"sites": [iv.Site.module("2")], "metric": Capped(100), "out": tmp_path}
        return sweep(iv.IntervenableModel(zoo.mlp()), data, data, **options).rows

    assert run(500) == run(500)
    with pytest.raises(iv.StorageError, match="info"):
        run(501)


def reorder_an_embedding(model):
    weight, row = model.net.get_input_embeddings().weight.data, model.tokenizer.vocab["dog"]
    weight[row] = weight[row].flip(0)


UNSEEN_IN_THE_FIRST_OUTPUT = {
    "config.new_entry": lambda model: setattr(model.net.config, "new_entry", 4),
    "weights": reorder_an_embedding,
    "limit": lambda model: setattr(model.net.hidden["options"], "limit", 200),
}


@pytest.mark.parametrize("change", UNSEEN_IN_THE_FIRST_OUTPUT)
def test_a_change_that_one_input_does_not_show_is_noticed(change, tmp_path):
    model, options = wrap("gpt2"), SimpleNamespace(limit=100)
    model.net.hidden = {"options": options}
    model.net.lm_head.register_forward_hook(lambda _, args, out: out.clamp(max=options.limit))
    sweep(model, EXAMPLES, layers=0, out=tmp_path)
    table = iv.train(
        model, neurons([0, 1]), TASKS, epochs=1, progress=False
    )._run.executor.data.table
    snapshot = ModelSnapshot(model._network, table)
    assert snapshot.matches(model._network)
    UNSEEN_IN_THE_FIRST_OUTPUT[change](model)
    assert not snapshot.matches(model._network)
    with pytest.raises(iv.StorageError, match=change):
        sweep(model, EXAMPLES, layers=0, out=tmp_path)


def test_the_tokenizer_counts(tmp_path):
    net, tokenizer = zoo.build("gpt2"), copy.deepcopy(zoo.tokenizer())
    sweep(iv.IntervenableModel(net, tokenizer=tokenizer), layers=0, out=tmp_path)
    tokenizer.eos_token = "dog"
    with pytest.raises(iv.StorageError, match="tokenizer"):
        sweep(iv.IntervenableModel(net, tokenizer=tokenizer), layers=0, out=tmp_path)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_a_model_that_was_saved_and_loaded_is_the_same(family, tmp_path):
    model = wrap(family)
    first = sweep(model, layers=0, out=tmp_path / "sweep").rows
    model.net.save_pretrained(tmp_path / "model")
    loaded = type(model.net).from_pretrained(tmp_path / "model")
    for net in (model.net, loaded):
        again = iv.IntervenableModel(net, tokenizer=model.tokenizer)
        assert sweep(again, layers=0, out=tmp_path / "sweep").rows == first


SCRIPT = """
import dataclasses, enum, functools, logging, pathlib, re, sys, torch
import intervene as iv

Kind = enum.Enum("Kind", "a b")
log, pattern, words = logging.getLogger("mine"), re.compile("a"), {"x", "y", "z", Kind.a}

@dataclasses.dataclass
class Options:
    path: pathlib.Path = pathlib.Path("a")

    @functools.cached_property
    def scale(self):
        return 2

class Net(torch.nn.Sequential):
    @torch.no_grad()
    def extra(self):
        return "a" in {"a", "b", "c"}

@functools.lru_cache
def factor():
    return Options().scale

def loss(logits, labels):
    log.debug("%s", [pattern, words, model, sys.stdout, object()])
    return factor() * torch.nn.functional.cross_entropy(logits, labels)

torch.manual_seed(0)
model = iv.IntervenableModel(Net(torch.nn.Linear(3, 3)))
examples = [iv.Example(x, {}, 2) for x in torch.eye(3)]
edit = iv.LoReFT(iv.Site.module("0"), 3, 1, seed=0)
print(iv.train(model, edit, examples, loss=loss, out=sys.argv[1], progress=False).losses)
"""


@pytest.mark.slow
def test_another_process_has_the_same_fingerprint(tmp_path):
    argv = [sys.executable, "-c", SCRIPT, str(tmp_path)]
    first, second = (
        subprocess.check_output(argv, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second
