"""Time LoReFT beside pyreft, and generation with an intervention beside plain `generate`.

Both libraries get the same token ids, order and start, and edit the first and last seven tokens.
pyreft's rotation is given our QR parametrisation, which costs no more than its own, so that the
losses can be compared.
"""

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import intervene as iv
from benchmarks import jobs
from benchmarks.timing import now
from recipes.reft import task

BATCH_SIZE, RANK, LR, ENDS, PEER_STEPS, TOLERANCE = 8, 4, 4e-3, 7, 8, 1e-3
Row = tuple[list[int], list[int]]  # the ids of a prompt and of its answer


def _load(device: str, tiny: bool) -> tuple[Any, list[Row]]:
    net, tokenizer = jobs.load("smollm", jobs.Setting(device, None, tiny, tiny=tiny))
    if tokenizer is None:
        ids = torch.randint(1, net.config.vocab_size, (2 * BATCH_SIZE, 20)).tolist()
        return net, [(row[: 15 + at % 3], row[17:]) for at, row in enumerate(ids)]
    rows = []
    for request in task.requests("train"):
        text = tokenizer.apply_chat_template(
            request.chat, add_generation_prompt=True, tokenize=False
        )
        rows.append(
            (tokenizer.encode(text), tokenizer.encode(request.answer + tokenizer.eos_token))
        )
    return net, rows


def _start(net: Any, layers: list[int]) -> list[iv.LoReFT]:
    sites = [iv.Site("block_output", layer=n, token=iv.Ends(ENDS, ENDS)) for n in layers]
    return [iv.LoReFT(site, net.config.hidden_size, RANK, seed=n) for n, site in enumerate(sites)]


def ours(net: Any, rows: list[Row], layers: list[int], epochs: int) -> tuple[float, list[float]]:
    """The seconds and the losses of a whole call, with its self-check and its cache."""
    examples = [iv.Example(torch.tensor(prompt), {}, answer) for prompt, answer in rows]
    options: dict[str, Any] = {"batch_size": BATCH_SIZE, "lr": LR, "shuffle": False}
    began, model = now(), iv.IntervenableModel(net)
    fit = iv.train(model, _start(net, layers), examples, epochs=epochs, progress=False, **options)
    return now() - began, fit.losses


class _ByQR(nn.Module):
    """Stands in for pyreft's `rotate_layer`."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.free = nn.Parameter(start.detach().clone())

    @property
    def weight(self) -> Tensor:
        q, r = torch.linalg.qr(self.free)
        signed: Tensor = q * r.diagonal().sign()
        return signed

    def forward(self, x: Tensor) -> Tensor:
        return x.float() @ self.weight


def peer(net: Any, rows: list[Row], layers: list[int], epochs: int) -> tuple[float, list[float]]:
    """The same for pyreft, called as its trainer calls it. Some steps are timed, and scaled up."""
    import pyreft

    places = []
    for layer, start in zip(layers, _start(net, layers), strict=True):
        edit = pyreft.LoreftIntervention(
            embed_dim=start.width, low_rank_dimension=RANK, dtype=torch.float32
        )
        edit.rotate_layer = _ByQR(start.directions)
        edit.learned_source.load_state_dict({"weight": start.weight, "bias": start.bias})
        place = {"layer": layer, "component": "block_output", "low_rank_dimension": RANK}
        places.append(place | {"intervention": edit})
    model = pyreft.get_reft_model(net, pyreft.ReftConfig(representations=places))
    optimizer = torch.optim.Adam(model.get_trainable_parameters(), LR)
    batches = [rows[at : at + BATCH_SIZE] for at in range(0, len(rows), BATCH_SIZE)] * epochs
    losses, seconds = [], []
    for batch in batches[: 1 + PEER_STEPS]:
        began = now()

        def padded(lists: list[list[int]], value: int) -> Tensor:
            return pad_sequence([*map(torch.tensor, lists)], True, value).to(net.device)

        inputs = {
            "input_ids": padded([prompt + answer for prompt, answer in batch], 0),
            "attention_mask": padded([[1] * len(prompt + answer) for prompt, answer in batch], 0),
        }
        labels = padded([[-100] * len(prompt) + answer for prompt, answer in batch], -100)
        tokens = [[*range(ENDS), *range(len(prompt) - ENDS, len(prompt))] for prompt, _ in batch]
        locations = {"sources->base": (None, [tokens] * len(layers))}
        optimizer.zero_grad()
        (loss := model(inputs, unit_locations=locations, labels=labels)[1].loss).backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(now() - began)
    return statistics.fmean(seconds[1:]) * len(batches), losses  # the first step warms up


def generation(net: Any, rows: list[Row], new_tokens: int, repeats: int) -> str:
    """Each intervention takes turns with plain `generate`, on one batch."""
    prompts = [torch.tensor(prompt) for prompt, _ in rows[:BATCH_SIZE]]
    inputs = {
        name: pad_sequence(tensors, True, padding_side="left").to(net.device)
        for name, tensors in (
            ("input_ids", prompts),
            ("attention_mask", [*map(torch.ones_like, prompts)]),
        )
    }
    options: dict[str, Any] = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    options["do_sample"] = False
    model, depth = iv.IntervenableModel(net), net.config.num_hidden_layers
    onward = iv.Site("block_output", layer=depth // 2, token=slice(-1, None))
    interventions = {
        "a LoReFT at every layer": iv.Intervention(_start(net, [*range(depth)])),
        "a vector at every new token": iv.Intervention(
            [iv.SteeringVector(onward, net.config.hidden_size)]
        ),
    }
    works: dict[str, Callable[[], object]] = {"": partial(net.generate, **inputs, **options)}
    for title, intervention in interventions.items():
        works[title] = partial(model.generate, inputs, intervention.to(net.device), **options)
    times: dict[str, list[float]] = {title: [] for title in works}
    for turn in range(repeats + 1):
        for title in sorted(works, reverse=turn % 2 == 1):
            began = now()
            works[title]()
            times[title] += [now() - began] * (turn > 0)  # the first turn warms up
    plain = times.pop("")
    ratios = {
        title: statistics.median(a / b for a, b in zip(seconds, plain, strict=True))
        for title, seconds in times.items()
    }
    extras = ", and ".join(f"{ratio - 1:+.1%} for {title}" for title, ratio in ratios.items())
    return f"Generation, beside {statistics.median(plain):.2f} s for plain generate: {extras}."


def main(argv: list[str] | None = None) -> int:
    """Print a line for each measurement. Returns 1 if pyreft's losses are not ours."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reft", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tiny", action="store_true", help="a tiny random model, to try the code")
    parts = ("one", "every", "generation")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args(argv)
    transformers.logging.set_verbosity_error()
    net, rows = _load(args.device, args.tiny)
    depth, gaps = net.config.num_hidden_layers, [0.0]
    fits = {"one": ([depth * 2 // 3], 10), "every": ([*range(depth)], 2)}
    for layers, epochs in (fit for name, fit in fits.items() if name in args.only):
        seconds, losses = ours(net, rows, layers, epochs)
        line = f"LoReFT at {len(layers)} of {depth} layers, {len(losses)} steps: {seconds:.1f} s."
        if importlib.util.find_spec("pyreft"):
            theirs, others = peer(net, rows, layers, epochs)
            gaps.append(max(abs(a - b) for a, b in zip(losses, others, strict=False)))
            line += (
                f" pyreft takes {theirs:.1f} s, or {theirs / seconds:.2f} times as long, and its "
                f"first {len(others)} losses are within {gaps[-1]:.1e} of ours."
            )
        else:
            line += " pyreft is not installed; `make benchmark` installs it."
        print(line, flush=True)
    if "generation" in args.only:
        print(generation(net, rows, *((3, 1) if args.tiny else (32, 7))))
    return int(max(gaps) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
