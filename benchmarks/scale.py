"""Time and peak memory of some large jobs, each in a process of its own.

`examples` draws the DAS paper's 640,000 examples of hierarchical equality, and trains on them for
one epoch. `concat` trains a rank-8 rotation over 128 tokens of a BERT layer, as one long vector.
`budget` trains on 200 examples, and on 2,000, with at most 50 MB of cache in memory.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable

import torch
import transformers

import intervene as iv
from recipes.equality import task


def examples(count: int, device: str) -> str:
    """Draw `count` examples, and train on them."""
    began = time.perf_counter()
    (data,) = task.examples("both", [count], seed=0)
    drawn = time.perf_counter()
    model = iv.IntervenableModel(task.network(16).to(device))
    start = iv.Alignment({task.site(1): iv.Rotation(16, {"left": 8, "right": 8}, seed=0)})
    iv.train_das(model, start, data, epochs=1, batch_size=6400, progress=False)
    trained = time.perf_counter() - drawn
    return f"{count:,} examples: drawn in {drawn - began:.1f} s; one epoch in {trained:.1f} s"


def concat(count: int, device: str, **shape: int) -> str:
    """Train on `count` pairs of 128 random tokens, in BERT with random weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("bert", **shape)
    net = transformers.AutoModelForSequenceClassification.from_config(config).to(device)
    site = iv.Site("block_output", layer=config.num_hidden_layers * 2 // 3, across="concat")
    start = iv.Alignment({site: iv.Rotation(128 * config.hidden_size, {"X": 8}, seed=0)})
    pairs = torch.randint(1, config.vocab_size, (count, 2, 128))
    data = [iv.Example(base, {"X": source}, i % 2) for i, (base, source) in enumerate(pairs)]
    began = time.perf_counter()
    fit = iv.train_das(iv.IntervenableModel(net), start, data, epochs=3, progress=False)
    losses = " to ".join(f"{fit.history[epoch]['loss']:.3f}" for epoch in (0, -1))
    seconds = time.perf_counter() - began
    return f"{start[site]} on {count} pairs: 3 epochs in {seconds:.0f} s; loss {losses}"


def budget(count: int, device: str, size: float = 50e6, **shape: int) -> str:
    """Train on `count` pairs of 64 random tokens, in a small GPT-2 with random weights."""
    torch.manual_seed(0)
    shape = {"n_embd": 256, "n_layer": 8, "n_head": 4, "vocab_size": 1000} | shape
    config = transformers.AutoConfig.for_model("gpt2", bos_token_id=0, eos_token_id=0, **shape)
    net = transformers.AutoModelForCausalLM.from_config(config).to(device)
    site = iv.Site("block_output", layer=config.num_hidden_layers // 2, token=-1)
    start = iv.Alignment({site: iv.Rotation(config.hidden_size, {"X": 4}, seed=0)})
    pairs = torch.randint(config.vocab_size, (count, 2, 64))
    data = [iv.Example(base, {"X": source}, source[0]) for base, source in pairs]
    began, limit = time.perf_counter(), iv.Budget(device=size, host=size)
    fit = iv.train_das(iv.IntervenableModel(net), start, data, budget=limit, progress=False)
    places = ", ".join(f"{name} {n / 1e6:.0f} MB" for name, n in fit.plan.placement.items())
    return f"{count:,} examples: 10 epochs in {time.perf_counter() - began:.1f} s; cache: {places}"


def _measure(job: Callable[[int, str], str], count: int, device: str) -> None:
    text = job(count, device)
    unit = 1 if sys.platform == "darwin" else 1024
    text += (
        f"; process peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f} GB"
    )
    if torch.device(device).type == "cuda":
        text += f"; GPU peak {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB"
    print(text)


def main(argv: list[str] | None = None) -> int:
    """Print a line for each job. Returns 1 if one fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)
    for job in ((examples, 640_000), (concat, 64), (budget, 200), (budget, 2000)):
        process = multiprocessing.get_context("spawn").Process(
            target=_measure, args=(*job, args.device)
        )
        process.start()
        process.join()
        if process.exitcode:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
