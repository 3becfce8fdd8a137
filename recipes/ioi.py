"""Find the direction in GPT-2 that says which of two names is the indirect object.

In "Mary and John went to the market. John handed a key to", the answer is the name that is not
repeated. The hypothesis is that the model holds the *slot* of that name, first or second, at the
last token. If so, taking that variable from a prompt whose answer is in the other slot makes the
model say the repeated name instead.
"""

import argparse
import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import intervene as iv
from recipes.tables import markdown

# Each name is one GPT-2 token. No test name is seen in training.
TRAIN_NAMES = (
    "Mary John Alice Robert Sarah Michael Emma David Laura James Anna Daniel Kate Paul Julia Mark "
    "Lisa Peter Rachel Thomas Susan Brian Karen Kevin Amy Jason Helen Eric Nancy Scott"
).split()
TEST_NAMES = (
    "Emily George Linda Steven Rebecca Andrew Jessica Richard Hannah Charles Megan Henry Diana "
    "Frank Claire Patrick"
).split()
PLACES = "market station school garden office beach library hospital".split()
THINGS = "key book ring drink ticket letter basket snack".split()
# These make prompts of 15, 17, 19 and 21 tokens. They were chosen because GPT-2 answers each
# correctly at least 95% of the time on names from neither list above.
OPENINGS = (
    "Today, {} and {} were at the {}.",
    "Yesterday, {} and {} spent the morning at the {}.",
    "Last week, {} and {} spent a long day at the {}.",
    "On Monday, {} and {} had a long talk at the {}, and afterwards",
)


@dataclass(frozen=True)
class Prompt:
    """A prompt, and the causal model's view of it."""

    text: str
    names: list[str]
    slot: int  # which of the names is the answer


def make_prompt(opening: str, names: list[str], slot: int, place: str, thing: str) -> Prompt:
    """The prompt whose answer is `names[slot]`."""
    text = f"{opening.format(*names, place)} {names[1 - slot]} handed a {thing} to"
    return Prompt(text, names, slot)


def make_examples(names: list[str], count: int, flips: int, seed: int) -> list[iv.Example]:
    """`count` examples, of which the first `flips` have a source with its answer in the other slot.

    A flip's source is its base with the two names in the other order. Both prompts have the same
    answer, so copying the source's answer cannot pass for moving its slot.
    """
    rng = random.Random(seed)
    examples = []
    for index in range(count):
        opening, place, thing = rng.choice(OPENINGS), rng.choice(PLACES), rng.choice(THINGS)
        base = make_prompt(opening, rng.sample(names, 2), rng.randrange(2), place, thing)
        if index < flips:
            source = make_prompt(opening, base.names[::-1], 1 - base.slot, place, thing)
        else:  # the answer changes and its slot does not, so the swap should change nothing
            source = make_prompt(opening, base.names[::-1], base.slot, place, thing)
        examples.append(
            iv.Example(
                base.text,
                {"slot": source.text},
                " " + base.names[source.slot],
                base_label=" " + base.names[base.slot],
                info={"slot": base.slot, "source_slot": source.slot},
            )
        )
    return examples


def show_flip(model: iv.IntervenableModel, alignment: iv.Alignment, example: iv.Example) -> None:
    """Print the model's answer to one prompt, before and after the swap."""
    print(f"\nbase:    {example.base}\nsource:  {example.sources['slot']}")
    for name, edits in (("before", []), ("after", alignment.swaps(example.sources))):
        with torch.no_grad():
            logits = model(example.base, edits).output.logits[0, -1]
        chance, token = logits.softmax(-1).max(-1)
        print(f"{name + ':':8} {model.tokenizer.decode(token)!r} with probability {chance:.2f}")


def side_by_side(reports: dict[str, iv.Audit]) -> str:
    """How often each direction flips the answer, and how far from natural its swaps lie."""
    rows = [
        [name, f"{report.controls['cause'].iia:.2f}", f"{max(report.divergence.values()):.1f}"]
        for name, report in reports.items()
    ]
    return markdown(["", "IIA on flips", "divergence"], rows)


def between_means(
    model: iv.IntervenableModel, site: iv.Site, train: list[iv.Example]
) -> iv.Alignment:
    """The direction from the mean activation of one slot to that of the other."""
    bases = [example.base for example in train]
    activations = iv.collect(model, bases, {"site": site})["site"]
    slots = [
        example.base.index(example.base_label) > example.base.index(" and ") for example in train
    ]
    return iv.Alignment({site: iv.Rotation.from_means(activations[:, 0], {"slot": slots})})


def compare(
    model: iv.IntervenableModel, fit: iv.Fit, train: list[iv.Example], test: list[iv.Example]
) -> None:
    """Print the audit by a softer metric, and that of a direction that was not optimised."""

    def log_probability(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return logits.log_softmax(-1).gather(1, labels[:, None])[:, 0]

    report = iv.audit(model, fit, test, refit=False, metric=log_probability)
    print(f"\nBy the label's log-probability:\n{report}")
    means = between_means(model, fit.alignment.sites[0], train)
    print(f"\nThe difference of the two slots' means:\n{iv.audit(model, means, test)}")


def main(argv: list[str] | None = None) -> None:
    """Train, audit, show a flip and save."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--component", default="block_output")
    parser.add_argument("--layer", type=int, default=8, help="counted from 0 (default: 8)")
    parser.add_argument("--rank", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="for the data, start and order")
    parser.add_argument("--refit", action="store_true", help="add the controls that train again")
    parser.add_argument("--compare", action="store_true", help="add two audits to compare with")
    parser.add_argument(
        "--natural",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="also train with natural=True",
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/ioi"), help="folder for the alignment"
    )
    args = parser.parse_args(argv)

    net = AutoModelForCausalLM.from_pretrained(args.model)
    model = iv.IntervenableModel(
        net.to(args.device), tokenizer=AutoTokenizer.from_pretrained(args.model)
    )
    train = make_examples(TRAIN_NAMES, count=200, flips=100, seed=args.seed)
    test = make_examples(TEST_NAMES, count=150, flips=100, seed=args.seed)

    site = iv.Site(args.component, layer=args.layer, token=-1)
    with torch.no_grad():
        width = model(train[0].base, read={"site": site}).reads["site"].shape[-1]
    rotation = iv.Rotation(width, {"slot": args.rank}, seed=args.seed)
    start = iv.Alignment({site: rotation})
    options: dict[str, Any] = {
        "epochs": args.epochs,
        "batch_size": 20,
        "lr": 1e-2,
        "seed": args.seed,
    }
    began = time.perf_counter()
    fit = iv.train_das(model, start, train, **options)
    print(f"\nTrained {site}, rank {args.rank}, in {time.perf_counter() - began:.0f} s")
    print(fit.plan)
    fit.alignment.save_pretrained(args.out)

    began = time.perf_counter()
    report = iv.audit(model, fit, test, refit=args.refit, seed=args.seed)
    report.to_json(args.out / "audit.json")
    print(f"\n{report}\n\nThe audit took {time.perf_counter() - began:.0f} s.")
    print(f"Held-out IIA on 100 flips with unseen names: {report.controls['cause']}")
    if args.natural:
        began = time.perf_counter()
        natural = iv.train_das(model, start, train, natural=True, **options)
        print(f"\nTrained again with natural=True, in {time.perf_counter() - began:.0f} s")
        natural.alignment.save_pretrained(args.out / "natural")
        natural_report = iv.audit(model, natural, test, refit=False, seed=args.seed)
        natural_report.to_json(args.out / "natural" / "audit.json")
        print(side_by_side({"plain DAS": report, "natural=True": natural_report}))
    if args.compare:
        compare(model, fit, train, test)

    flipped = iv.evaluate(model, fit.alignment, test[:8], replay=False, progress=False).scores
    if flipped.any():
        print("\nThe first test prompt that gives the counterfactual answer:", end="")
        show_flip(model, fit.alignment, test[int(flipped.argmax())])
    print(f"\nSaved to {args.out}. Load it with iv.Alignment.from_pretrained({str(args.out)!r}).")


if __name__ == "__main__":
    main()
