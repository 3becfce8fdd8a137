"""Trace where GPT-2 recalls a fact (Meng et al., 2022), as a heatmap over layers and tokens.

Noise on the subject's embeddings destroys the answer. Each cell puts one clean hidden state back
into the noisy run, and shows how likely the answer then is.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from matplotlib import pyplot
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import intervene as iv


@torch.no_grad()
def trace(
    model: iv.IntervenableModel, prompt: str, subject: str, samples: int, seed: int
) -> tuple[Tensor, int, float, float]:
    """The answer's chance `[tokens, layers]`, the answer, and its chance when clean and noisy."""
    net: Any = model.net
    layers = range(net.config.num_hidden_layers)
    sites = {str(layer): iv.Site("block_output", layer=layer) for layer in layers}
    clean = model(prompt, read=sites)
    best, answer = clean.output.logits[0, -1].softmax(-1).max(-1)
    batch = iv.Batch([prompt] * samples, spans={"subject": subject})
    spread = 3 * net.get_input_embeddings().weight.std().item()
    noise = iv.Noise(iv.Site("embedding_output", token="subject"), spread, seed=seed)

    def chance(*edits: iv.Edit) -> float:
        logits = model(batch, [noise, *edits], forward_kwargs={"logits_to_keep": 1}).output.logits
        return float(logits[:, -1].softmax(-1)[:, answer].mean())

    grid = torch.empty(clean.reads["0"].shape[1], len(layers))
    for layer in tqdm(layers, unit="layer"):
        for token, state in enumerate(clean.reads[str(layer)][0]):
            site = iv.Site("block_output", layer=layer, token=token)
            grid[token, layer] = chance(iv.Set(site, state))
    return grid, int(answer), float(best), chance()


def main(argv: list[str] | None = None) -> None:
    """Print the controls and each token's best layer, and draw the heatmap."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompt", default="Steve Jobs was the founder of")
    parser.add_argument("--subject", default="Steve Jobs")
    parser.add_argument("--samples", type=int, default=10, help="of the noise")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/tracing"), metavar="DIR")
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    net = AutoModelForCausalLM.from_pretrained(args.model).to(args.device)
    model = iv.IntervenableModel(net, tokenizer=tokenizer)
    grid, answer, clean, noisy = trace(model, args.prompt, args.subject, args.samples, args.seed)
    tokens = [str(tokenizer.decode(token)).strip() for token in tokenizer(args.prompt)["input_ids"]]
    title = f"p({tokenizer.decode(answer)!r}): {clean:.3f} clean, {noisy:.3f} with noise"
    print(title)
    for token, row in zip(tokens, grid, strict=True):
        print(f"  {token:12} {row.max():.3f} at layer {row.argmax()}")

    figure, ax = pyplot.subplots(figsize=(7, 1.4 + 0.3 * len(tokens)), layout="constrained")
    image = ax.imshow(grid.numpy(), cmap="Purples", aspect="auto", vmin=0)
    ax.set_yticks(range(len(tokens)), tokens, parse_math=False)
    ax.set_xlabel("layer whose output is restored")
    ax.set_title(title, parse_math=False)
    figure.colorbar(image, label="chance of the answer")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "tracing.png", dpi=100)


if __name__ == "__main__":
    main()
