"""Three edits of a dataset, each beside what an expert would write by hand.

The peers score the last token alone, with no gradients, on one batch of all the prompts.
"""

import argparse
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import intervene as iv
from benchmarks.timing import now
from recipes import ioi
from recipes.locate.tasks import GPT2, load

CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct"
_PROMPTS, _WINDOW, _NEW_TOKENS = 32, 3, 32
_TOPICS = (
    "sleep cooking running travel saving reading gardens chess music writing cycling tea painting "
    "camping coffee swimming"
).split()
Seconds = float


def _timed(work: Callable[[], Any]) -> tuple[Any, Seconds]:
    began = now()
    return work(), now() - began


def _gifts(model: iv.IntervenableModel) -> tuple[list[iv.Example], Any, Tensor]:
    """Prompts with their answers, and the same as one left-padded batch with the answers' ids."""
    pairs = ioi.make_examples(ioi.TRAIN_NAMES, _PROMPTS, _PROMPTS, seed=0)
    examples = [iv.Example(pair.base, label=pair.base_label) for pair in pairs]
    tokenizer = model.tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    texts = [getattr(example.base, "inputs", example.base) for example in examples]
    batch = dict(tokenizer(texts, padding=True, padding_side="left", return_tensors="pt"))
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    answers = torch.tensor([tokenizer.encode(example.label)[0] for example in examples])
    return examples, batch | {"logits_to_keep": 1, "use_cache": False}, answers


def _probability(logits: Tensor, answers: Tensor) -> float:
    return logits[:, -1].softmax(1).gather(1, answers[:, None]).mean().item()


def ablate_heads(model: iv.IntervenableModel) -> tuple[Seconds, Seconds, float]:
    """Our time, nnsight's and the largest gap. nnsight is timed on one head of each layer."""
    from nnsight import NNsight

    examples, batch, answers = _gifts(model)
    options: dict[str, Any] = {"token": -1, "edit": iv.Mean, "progress": False}
    grid, ours = _timed(lambda: iv.patch_heads(model, examples, **options))
    traced = NNsight(load(GPT2).net)

    @torch.no_grad()
    def ablated(layer: int) -> float:
        with traced.trace(**batch):
            head = traced.transformer.h[layer].attn.c_proj.input[:, -1, :64]
            head[:] = head.mean(0)
            logits = traced.lm_head.output.save()
        return _probability(logits, answers)

    ablated(0)
    values, seconds = _timed(lambda: [ablated(layer) for layer in range(12)])
    return ours, seconds * 12, (grid.values[:, 0] - torch.tensor(values)).abs().max().item()


def knock_out(model: iv.IntervenableModel) -> tuple[Seconds, Seconds, float]:
    """The same for the last token's attention to the first five, in each window of layers."""
    from nnsight import NNsight

    examples, batch, answers = _gifts(model)
    sites = [iv.Site("attention_weights", layer=layer, token=-1) for layer in range(12)]
    windows = [range(max(0, at - _WINDOW), min(12, at + _WINDOW + 1)) for at in range(12)]
    cells = [[sites[layer] for layer in window] for window in windows]
    edit = functools.partial(iv.Knockout, keys=slice(0, 5))
    grid, ours = _timed(lambda: iv.patch(model, examples, cells, edit=edit, progress=False))

    traced, is_token = NNsight(load(GPT2).net), batch["attention_mask"].bool()
    width = is_token.shape[1]
    mask = torch.ones(width, width, dtype=torch.bool).tril() & is_token[:, None, None]
    mask |= torch.eye(width, dtype=torch.bool)
    mask[:, 0, -1] &= batch["position_ids"] >= 5

    @torch.no_grad()
    def knocked(window: range) -> float:
        with traced.trace(**batch):
            for layer in window:
                attention = traced.transformer.h[layer].attn
                args, kwargs = attention.inputs
                attention.inputs = args, kwargs | {"attention_mask": mask}
            logits = traced.lm_head.output.save()
        return _probability(logits, answers)

    knocked(windows[0])
    values, seconds = _timed(lambda: [knocked(window) for window in windows])
    return ours, seconds, (grid.values[:, 0] - torch.tensor(values)).abs().max().item()


def remove_direction(model: iv.IntervenableModel) -> tuple[Seconds, Seconds, float]:
    """Our time, that of hooks, and the share of texts that differ: unedited, and without two."""
    net: Any = model.net
    requests = [
        f"{ask} on {topic}." for topic in _TOPICS for ask in ("List three tips", "Advise me")
    ]
    chats = [[{"role": "user", "content": request}] for request in requests]
    bases = [iv.Rotation(net.config.hidden_size, {"it": 1}, seed=seed) for seed in (0, 1)]
    judge = iv.Judge(lambda text, example: "1." in text, max_new_tokens=_NEW_TOKENS)
    sites = [iv.Site("block_output", layer=layer) for layer in range(len(net.model.layers))]

    def by_us() -> list[str]:
        examples, cache, texts = [iv.Example(chat) for chat in chats], iv.Cache(), []
        for basis in bases:
            edits = [iv.Zero(site, subspace=basis["it"]) for site in sites]
            result = iv.evaluate(model, edits, examples, metric=judge, cache=cache, progress=False)
            texts += result.texts or []
        return texts + (result.unedited_texts or [])

    @torch.no_grad()
    def by_hooks(basis: iv.Rotation | None) -> list[str]:
        tokenizer = model.tokenizer
        prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
        with contextlib.ExitStack() as stack:
            if basis is not None:
                unit = basis["it"].encode(torch.eye(basis.width))

                def remove(module: Any, args: Any, hidden: Tensor) -> Tensor:
                    return hidden - (hidden @ unit) @ unit.T

                for block in net.model.layers:
                    stack.enter_context(block.register_forward_hook(remove))
            ids = net.generate(**batch, max_new_tokens=_NEW_TOKENS, do_sample=False)
        new_ids = ids[:, batch["input_ids"].shape[1] :]
        return list(tokenizer.batch_decode(new_ids, skip_special_tokens=True))

    our_texts, ours = _timed(by_us)
    texts, seconds = _timed(lambda: [text for basis in (*bases, None) for text in by_hooks(basis)])
    differing = sum(first != second for first, second in zip(our_texts, texts, strict=True))
    return ours, seconds, differing / len(texts)


_JOBS = {
    "heads": (ablate_heads, GPT2, "nnsight"),
    "knockout": (knock_out, GPT2, "nnsight"),
    "direction": (remove_direction, CHAT, "hooks"),
}


def main(argv: list[str] | None = None) -> None:
    """Print the times of one run."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.edits", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_JOBS), default=list(_JOBS))
    for name in parser.parse_args(argv).only:
        job, checkpoint, peer = _JOBS[name]
        model = load(checkpoint)
        warm_up = [iv.Example("A first call", label=" is")]
        iv.evaluate(model, None, warm_up, metric=["accuracy", "exact_match"], progress=False)
        ours, theirs, gap = job(model)
        print(f"{name}: {ours:.1f} s, {peer} {theirs:.1f} s ({theirs / ours:.2f}), gap {gap:.1g}")
        if gap > (0.05 if peer == "hooks" else 1e-4):
            raise SystemExit(f"{name}: the results differ from those of {peer}.")


if __name__ == "__main__":
    main()
