"""Find the heads of GPT-2 that write the indirect object to the logits (Wang et al., 2022).

Each head's output at the last token is taken from a prompt with three unrelated names, while all
later heads are held at their clean values. What is left is the head's path to the logits, directly
and through MLPs. The metric is the logit of the indirect object minus that of the repeated name.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib import pyplot
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import intervene as iv
from recipes import ioi


@torch.no_grad()
def effects(model: iv.IntervenableModel, layers: Sequence[int], count: int, seed: int) -> Tensor:
    """The share of the logit difference that is lost with each head: `[layers, heads]`."""
    rng = random.Random(seed)
    opening = ioi.OPENINGS[0]
    prompts, corrupted, answers = [], [], []
    for index in range(count):
        names = rng.sample(ioi.TRAIN_NAMES, 5)
        place = rng.choice(ioi.PLACES)
        thing = rng.choice(ioi.THINGS)
        slot = index % 2
        prompts.append(ioi.make_prompt(opening, names[:2], slot, place, thing).text)
        corrupted.append(f"{opening.format(*names[2:4], place)} {names[4]} handed a {thing} to")
        right_and_wrong = names[slot], names[1 - slot]
        answers.append([model.tokenizer.encode(f" {name}")[0] for name in right_and_wrong])

    def difference(edits: list[iv.Edit]) -> float:
        # The prompts are of one length, so the last column is each one's last token.
        logits = model(prompts, edits, forward_kwargs={"logits_to_keep": 1}).output.logits[:, -1]
        right, wrong = logits.cpu().gather(1, torch.tensor(answers)).T
        return float((right - wrong).mean())

    config: Any = model.net.config
    sites = [
        iv.Site("head_output", layer=layer, token=-1) for layer in range(config.num_hidden_layers)
    ]
    read = {str(site.layer): site for site in sites}
    clean = model(prompts, read=read).reads
    corrupt = model(corrupted, read=read).reads
    whole = difference([])
    heads = model.heads(sites[0])
    print(f"The clean logit difference is {whole:.2f} on {count} prompts.")
    grid = torch.empty(len(layers), heads)
    for row, layer in enumerate(tqdm(layers, unit="layer")):
        held = [iv.Set(site, clean[str(site.layer)]) for site in sites[layer + 1 :]]
        for head, values in enumerate(corrupt[str(layer)].chunk(heads, dim=-1)):
            sender = iv.Set(iv.Site("head_output", layer=layer, token=-1, head=head), values)
            grid[row, head] = 1 - difference([sender, *held]) / whole
    return grid


def main(argv: list[str] | None = None) -> None:
    """Print the heads that help and hinder most, and draw them all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=list(range(12)))
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/ioi-heads"), metavar="DIR")
    args = parser.parse_args(argv)

    name = "openai-community/gpt2"
    net = AutoModelForCausalLM.from_pretrained(name).to(args.device)
    model = iv.IntervenableModel(net, tokenizer=AutoTokenizer.from_pretrained(name))
    grid = effects(model, args.layers, args.prompts, args.seed)
    ranked = sorted(
        (float(effect), f"{layer}.{head}")
        for layer, row in zip(args.layers, grid, strict=True)
        for head, effect in enumerate(row)
    )
    for title, heads in (("help", ranked[::-1][:5]), ("hinder", ranked[:3])):
        listed = ", ".join(f"{head} ({effect:+.0%})" for effect, head in heads)
        print(f"Heads that {title}: {listed}")

    figure, ax = pyplot.subplots(figsize=(5.4, 1.2 + 0.27 * len(grid)), layout="constrained")
    reach = float(grid.abs().max())
    image = ax.imshow(grid.numpy(), cmap="RdBu", vmin=-reach, vmax=reach, aspect="auto")
    ax.set(xlabel="head", ylabel="layer", xticks=range(grid.shape[1]))
    ax.set_yticks(range(len(grid)), map(str, args.layers))
    figure.colorbar(image, label="share of the logit difference")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "ioi-heads.png", dpi=100)


if __name__ == "__main__":
    main()
