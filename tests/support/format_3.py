"""What the fixtures of format 3 were made from. They must never be made again."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import intervene as iv
from tests.support import analyses, zoo

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDER = FIXTURES / "format-3"
EXAMPLES, SITE = analyses.EXAMPLES, analyses.SITE
COMMAND = "das model --train pairs.csv --out out --ranks 1 --epochs 1 --no-refit --quiet".split()
COMMAND += ["--tokens", "last", "--components", "block_output"]


def saved_model():
    """One whose weights are the same on any machine."""
    folder = FIXTURES / "format-1" / "run" / "model"
    net, tokenizer = (x.from_pretrained(folder) for x in (AutoModelForCausalLM, AutoTokenizer))
    return iv.IntervenableModel(net, tokenizer=tokenizer)


def search(model, out):
    options = {"layers": 1, "tokens": [-1], "ranks": 1, "epochs": 1, "progress": False}
    return iv.locate(model, EXAMPLES, EXAMPLES, metric="logit_difference", out=out, **options)


def judged(model, out):
    judge = iv.Judge(lambda text, example: len(text), max_new_tokens=3, out=out)
    prompts = [iv.Example(x.base) for x in EXAMPLES[:3]]
    return iv.evaluate(model, iv.Zero(SITE), prompts, metric=judge, progress=False)


def saves():
    """An object of each kind, with what formats 1 and 2 could not hold."""
    transcoder = iv.SparseAutoencoder.from_pretrained(
        FIXTURES / "autoencoders" / "saelens-jumprelu_skip_transcoder"
    )
    weights = iv.Site("attention_weights", layer=1, token=-1)
    later = iv.Site("block_middle", layer=0, token=iv.New(after="="))
    rotation = iv.Rotation(zoo.WIDTH, {"X": 2}, seed=0)
    edits = [iv.Knockout(weights, keys=[1, 2]), iv.Set(later, torch.arange(16.0))]
    prompts = [iv.Example(x.base, label=x.base_label) for x in EXAMPLES]
    edges = iv.patch_edges(analyses.model(), prompts, ablation="mean", check=2, progress=False)
    return {
        "alignment": iv.Alignment({transcoder.site: transcoder.select({"X": [0, 3]})}),
        "edit": iv.Swap(SITE, iv.SourceOf("X"), subspace=rotation["X"]),
        "intervention": iv.Intervention(edits),
        "circuit": edges.top(12),
    }
