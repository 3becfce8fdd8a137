"""Steer a chat model towards a topic while it generates, beside a random direction of equal size.

The direction is the mean activation on sentences about the sea, minus that on other sentences.
"""

import argparse
import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import intervene as iv

FRAMES = ("I keep thinking about the {}", "She wrote a poem about the {}", "Tell me about the {}")
ON_TOPIC = "ocean sea waves coast whales tide".split()
OFF_TOPIC = "office budget kitchen election engine garden".split()
QUESTIONS = (
    "Describe a place that you would like to visit.",
    "Write the first sentence of a story.",
    "What should I paint today?",
    "Suggest something to do this weekend.",
    "Name something beautiful.",
    "What should my school essay be about?",
)
TOPIC = re.compile(r"\b(ocean|sea|wave|coast|whale|tid(e|al)|beach|shore|marine|water)", re.I)


def contrast_pairs() -> list[tuple[str, str]]:
    """Sentences that differ only in whether they are about the sea."""
    words = list(zip(ON_TOPIC, OFF_TOPIC, strict=True))
    return [(frame.format(on), frame.format(off)) for frame in FRAMES for on, off in words]


def main(argv: list[str] | None = None) -> None:
    """Print the answers with no edit, a random direction and the topic's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layer", type=int, default=15)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of the random direction")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    net = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    model = iv.IntervenableModel(net, tokenizer=AutoTokenizer.from_pretrained(args.model))
    onward = iv.Site("block_output", layer=args.layer, token=slice(-1, None))
    steering = iv.steer(model, contrast_pairs(), onward, progress=False)
    topic = next(steering.parameters()).detach().cpu()
    noise = torch.randn(len(topic), generator=torch.Generator().manual_seed(args.seed))
    control = iv.Intervention([iv.Add(onward, noise * topic.norm() / noise.norm())])
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    arms = {"no edit": iv.Intervention(), "random direction": control, "steered": steering}
    for name, intervention in arms.items():
        edits = intervention.scaled(args.scale)
        generation = model.generate(chats, edits, max_new_tokens=args.tokens, do_sample=False)
        texts = generation.texts or []
        hits = sum(TOPIC.search(text) is not None for text in texts)
        print(f"\n{name}: {hits} of {len(texts)} answers mention the sea")
        print(*(f"  {' '.join(text.split())}" for text in texts), sep="\n")


if __name__ == "__main__":
    main()
