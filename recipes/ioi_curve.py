"""Hold GPT-2's indirect-object direction at each value, and watch the answer change names.

Run `python -m recipes.ioi` first, to learn the direction.
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import intervene as iv
from recipes import ioi


def main(argv: list[str] | None = None) -> None:
    """Print and draw the curve, for the learned direction and for a random one."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--alignment", type=Path, default=Path("runs/ioi"))
    parser.add_argument("--prompts", type=int, default=48)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/ioi-curve"), help="for the figure")
    args = parser.parse_args(argv)
    try:
        alignment = iv.Alignment.from_pretrained(args.alignment)
    except iv.StorageError as error:
        parser.error(f"{error} Run python -m recipes.ioi first.")

    net = AutoModelForCausalLM.from_pretrained(args.model, device_map=args.device)
    model = iv.IntervenableModel(net, tokenizer=AutoTokenizer.from_pretrained(args.model))
    iv.Alignment.from_pretrained(args.alignment, model=model)  # checks that it is the right model
    ((site, rotation),) = alignment.items()
    examples = ioi.make_examples(ioi.TEST_NAMES, count=args.prompts, flips=args.prompts, seed=0)
    prompts = [example.base for example in examples]
    # A flip's two labels are the prompt's two names. Put them in the order in which they appear.
    names = [
        sorted((example.label, example.base_label), key=example.base.index) for example in examples
    ]

    def curve(basis: iv.Basis, values: object = None) -> iv.CausalEffect:
        return iv.site_ace(
            model,
            site,
            prompts,
            values,
            subspace=basis["slot"],
            output=lambda logits: logits.softmax(-1),
            labels=names,
        )

    learned = curve(rotation)
    control = curve(iv.Rotation(rotation.width, {"slot": 1}, seed=0), learned.values)
    print("\nMean probability of the first and the second name\n  value    learned      random")
    for index in range(0, len(learned.values), 4):
        first, second = learned.expectation[index]
        control_first, control_second = control.expectation[index]
        print(
            f"{learned.values[index]:7.1f}  {first:.2f} {second:.2f}   "
            f"{control_first:.2f} {control_second:.2f}"
        )
    args.out.mkdir(parents=True, exist_ok=True)
    learned.plot(labels=["first name", "second name"]).savefig(args.out / "ioi-curve.png")
    print(f"The figure is in {args.out}.")


if __name__ == "__main__":
    main()
