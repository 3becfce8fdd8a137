"""Time one DAS fit with and without the shortcuts, and check that the losses agree.

The fit is that of `recipes.ioi`: 200 examples, batches of 20, 10 epochs, rank 1 at the last token.
Each time covers the whole `train_das` call, so tokenising, self-checks and cache filling count.
"""

import argparse
import platform
import statistics
import sys
import time
from typing import Any

import torch
import transformers

import intervene as iv
from recipes import ioi

# Shapes for random weights, which need no download.
SHAPES: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "llama-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
}


def pretrained_job(
    device: str, dtype: torch.dtype
) -> tuple[iv.IntervenableModel, list[iv.Example]]:
    """GPT-2 and the recipe's training set."""
    name = "openai-community/gpt2"
    net = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device)
    model = iv.IntervenableModel(net, tokenizer=transformers.AutoTokenizer.from_pretrained(name))
    return model, ioi.make_examples(ioi.TRAIN_NAMES, count=200, flips=100, seed=0)


def random_job(
    shape: str, tokens: int, device: str, dtype: torch.dtype
) -> tuple[iv.IntervenableModel, list[iv.Example]]:
    """Random weights, and 200 pairs of random prompts within 3 of `tokens` long."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    with torch.device(device):
        net = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    examples = []
    for index in range(200):
        base, source = torch.randint(config.vocab_size, (2, tokens - 3 + 2 * (index % 4)))
        examples.append(iv.Example(base, {"slot": source}, source[0]))
    return iv.IntervenableModel(net), examples


def timed_fit(
    model: iv.IntervenableModel, examples: list[iv.Example], epochs: int, replay: bool
) -> tuple[float, iv.Fit]:
    """The seconds that one fit takes, two thirds of the way through the model, and the fit."""
    config: Any = model.net.config
    site = iv.Site("block_output", layer=config.num_hidden_layers * 2 // 3, token=-1)
    alignment = iv.Alignment({site: iv.Rotation(config.hidden_size, {"slot": 1}, seed=0)})
    began = time.perf_counter()
    # The fit ends by copying its losses to the host, so all device work is done when it returns.
    fit = iv.train_das(
        model, alignment, examples, epochs=epochs, batch_size=20, replay=replay, progress=False
    )
    return time.perf_counter() - began, fit


def main(argv: list[str] | None = None) -> int:
    """Print the comparison. Returns 1 if float32 losses differ by more than 1e-3."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--random", choices=SHAPES, help="use random weights of this shape")
    parser.add_argument("--tokens", type=int, default=18, help="mean prompt length, with --random")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many")
    args = parser.parse_args(argv)

    dtype = getattr(torch, args.dtype)
    if args.random:
        model, examples = random_job(args.random, args.tokens, args.device, dtype)
    else:
        model, examples = pretrained_job(args.device, dtype)
    hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    if torch.device(args.device).type == "cuda":
        hardware = torch.cuda.get_device_name(args.device)
    print(f"{hardware}; torch {torch.__version__}; transformers {transformers.__version__}")

    times, fits = {}, {}
    for replay in (True, False):
        timed_fit(model, examples[:20], 1, replay)  # loads the weights and the kernels
        runs = [timed_fit(model, examples, args.epochs, replay) for _ in range(args.repeats)]
        seconds = [run[0] for run in runs]
        times[replay], fits[replay] = statistics.median(seconds), runs[0][1]
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"replay={replay!s:5} {times[replay]:8.2f} s  ({spread})")
    gap = max(abs(a - b) for a, b in zip(fits[True].losses, fits[False].losses, strict=True))
    print(f"speed-up     {times[False] / times[True]:8.1f} x")
    print(f"largest difference in {len(fits[True].losses)} losses: {gap:.1e}")
    print(fits[True].plan)
    return int(dtype == torch.float32 and gap > 1e-3)


if __name__ == "__main__":
    sys.exit(main())
