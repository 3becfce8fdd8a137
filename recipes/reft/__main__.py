"""Teach a small chat model to reply in JSON by ReFT, beside LoRA and no tuning."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import intervene as iv
from recipes.reft import task
from recipes.runs import write
from recipes.tables import markdown

BATCH_SIZE, NEW_TOKENS = 8, 14


def parse(argv: list[str] | None) -> argparse.Namespace:
    """The command line's options."""
    parser = argparse.ArgumentParser(prog="python -m recipes.reft", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--layers", type=int, nargs="+", default=[10, 15, 20], help="default: %(default)s")
    add("--rank", type=int, default=4, help="of each LoReFT (default: %(default)s)")
    add("--last", type=int, default=5, help="the prompt tokens to edit (default: %(default)s)")
    add("--epochs", type=int, default=10, help="default: %(default)s")
    add("--lr", type=float, default=4e-3, help="of ReFT (default: %(default)s)")
    add("--lora-epochs", type=int, default=3, help="0 leaves LoRA out (default: %(default)s)")
    add("--lora-lr", type=float, default=3e-3, help="default: %(default)s")
    add("--score-on", choices=["test", "validation"], default="test", help="tune on validation")
    add("--seed", type=int, default=0, help="for the start and the order")
    add("--device", default="cpu")
    add("--out", type=Path, default=Path("runs/reft"), metavar="DIR")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    """Train each method, score its greedy replies, and write the table and the intervention."""
    args = parse(argv)
    began = time.perf_counter()
    net: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = iv.IntervenableModel(net.to(args.device), tokenizer=tokenizer)
    train, held_out = task.requests("train"), task.requests(args.score_on)
    body: list[list[str]] = []
    misses: list[str] = []

    def score(title: str, edits: iv.Intervention, parameters: int, seconds: float) -> None:
        chats = [request.chat for request in held_out]
        replies = model.generate(chats, edits, max_new_tokens=NEW_TOKENS, do_sample=False).texts
        pairs = zip(held_out, replies or (), strict=True)
        wrong = [
            (request.text, reply) for request, reply in pairs if not request.is_answered_by(reply)
        ]
        right = len(held_out) - len(wrong)
        share = f"{right / len(held_out):.0%} ({right} of {len(held_out)})"
        body.append([title, f"{parameters:,}", f"{seconds:.0f}", share])
        misses.extend(f"{title}: {text!r} -> {reply!r}" for text, reply in wrong[:3])

    score("no tuning", iv.Intervention(), 0, 0)

    sites = [
        iv.Site("block_output", layer=layer, token=iv.Ends(last=args.last)) for layer in args.layers
    ]
    start = iv.Intervention(
        iv.LoReFT(site, net.config.hidden_size, args.rank, seed=100 * args.seed + index)
        for index, site in enumerate(sites)
    )
    examples = [
        iv.Example(request.chat, {}, request.answer + tokenizer.eos_token) for request in train
    ]
    clock = time.perf_counter()
    options = {"epochs": args.epochs, "lr": args.lr, "seed": args.seed}
    fit = iv.train(model, start, examples, batch_size=BATCH_SIZE, schedule="linear", **options)
    count = sum(parameter.numel() for parameter in start.parameters())
    score("LoReFT", fit.intervention, count, time.perf_counter() - clock)
    fit.intervention.save_pretrained(args.out / "intervention")

    if args.lora_epochs:
        from recipes.reft import lora  # only this needs peft

        clock = time.perf_counter()
        net = lora.tuned(
            net, tokenizer, train, args.lora_epochs, BATCH_SIZE, args.lora_lr, args.seed
        )
        seconds = time.perf_counter() - clock
        model = iv.IntervenableModel(net.eval(), tokenizer=tokenizer)
        score("LoRA", iv.Intervention(), net.get_nb_trainable_parameters()[0], seconds)

    sections = [
        f"{args.model}, trained on {len(train)} examples with seed {args.seed}, and scored on "
        f"{args.score_on} prompts of other topics and wordings.",
        markdown(["method", "parameters", "seconds to train", "right replies"], body),
        "The first wrong replies of each:",
        "```\n" + "\n".join(misses) + "\n```",
        f"The whole run took {(time.perf_counter() - began) / 60:.1f} minutes.",
    ]
    text = "\n\n".join(sections) + "\n"
    write(args.out / "tables.md", text)
    print(f"\n{text}\nThe results are in {args.out}.")


if __name__ == "__main__":
    main()
