"""Time attribution on GPT-2: the head grid beside exact patching, and edges beside plain passes.

TransformerLens's edge attribution runs on the same model and pairs, in the same call.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import intervene as iv
from benchmarks import jobs, loops
from benchmarks.timing import now, peak_memory
from benchmarks.worker import Worker

BATCH_SIZE = 32
_LENS_KINDS = {"q_input": "<q>", "k_input": "<k>", "v_input": "<v>"}


@dataclass(frozen=True)
class Taken:
    """The seconds and the peak memory of one contender, with any edge scores that it gave."""

    seconds: float
    scores: dict[str, float] = field(default_factory=dict)
    gigabytes: float = field(default_factory=lambda: peak_memory() / 1e9)


def _job(setting: jobs.Setting, pairs: int) -> jobs.Job:
    """The demo's flips, whose prompts have 15 to 21 tokens."""
    job = jobs.build("fit", setting)
    return replace(job, examples=job.examples[:pairs])


def _timed(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        began = now()
        work()
        times.append(now() - began)
    return statistics.median(times)


def heads(setting: jobs.Setting, pairs: int) -> tuple[float, float]:
    """The seconds of the whole grid, by attribution with its check, and exactly."""
    job = _job(setting, pairs)
    model = iv.IntervenableModel(job.net)

    def grid(method: str) -> iv.PatchGrid:
        return iv.patch_heads(model, job.examples, method=method, progress=False)

    return _timed(lambda: grid("attribution"), 2), _timed(lambda: grid("exact"))


def edges(setting: jobs.Setting, pairs: int, compared: int) -> tuple[Taken, float]:
    """EAP with its check, and the seconds of the plain passes, timed in turns.

    The scores are those on the first `compared` pairs.
    """
    job = _job(setting, pairs)
    model = iv.IntervenableModel(job.net)

    def eap(examples: list[iv.Example] = job.examples, **options: Any) -> iv.Circuit:
        return iv.patch_edges(model, examples, method="eap", progress=False, **options)

    scores = eap(job.examples[:compared], check=0, gradient="plain").scores  # as the peer has it
    times = [(_timed(eap), _timed(lambda: _plain_passes(job))) for _ in range(2)]
    ours, plain = map(statistics.fmean, zip(*times, strict=True))
    return Taken(ours, scores), plain


def _plain_passes(job: jobs.Job) -> None:
    """Two forward passes, and a backward pass to the embeddings, with only the last logits."""
    examples = sorted(job.examples, key=lambda example: len(example.base["input_ids"]))
    for start in range(0, len(examples), BATCH_SIZE):
        batch = examples[start : start + BATCH_SIZE]
        with torch.no_grad():
            sources = loops.padded(job, [example.sources["X"] for example in batch])
            job.net(**sources)
        bases = dict(loops.padded(job, [example.base for example in batch]))
        embedded = job.net.get_input_embeddings()(bases.pop("input_ids")).requires_grad_()
        logits = job.net(inputs_embeds=embedded, **bases).logits
        logits[:, 0, batch[0].label].sum().backward()


def lens(setting: jobs.Setting, pairs: int, compared: int) -> Taken:
    """TransformerLens, which takes a pair at a time. It is timed on `compared`, and scaled up."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module
    from transformer_lens.tools.analysis import attribution_patching as attribution

    job = _job(setting, pairs)
    bridge = build_bridge_from_module(job.net, type(job.net).__name__, hf_config=job.net.config)
    bridge.eval().requires_grad_(True)
    config = attribution.EdgeAttributionConfig(granularity="edge")
    scores, seconds = dict[str, float](), 0.0
    for example in job.examples[:compared]:

        def difference(logits: Tensor, example: iv.Example = example) -> Tensor:
            return logits[0, -1, example.label] - logits[0, -1, example.base_label]

        # It takes the gradient at its "corrupt" input, which is our base.
        prompts = (
            x["input_ids"][None].to(job.net.device) for x in (example.sources["X"], example.base)
        )
        began = now()
        result = attribution.attribution_patch(bridge, *prompts, difference, config)
        seconds += now() - began
        for (writer, reader), score in result.edge_scores.items():  # one for each position
            name = f"{_name(writer)}->{_name(reader)}"
            scores[name] = scores.get(name, 0.0) + score / compared
    tokens = [len(example.base["input_ids"]) for example in job.examples]
    return Taken(seconds * sum(tokens) / sum(tokens[:compared]), scores)


def _name(node: Any) -> str:
    if node.head is not None:
        return f"a{node.layer}.h{node.head}{_LENS_KINDS.get(node.kind, '')}"
    return f"m{node.layer}" if node.kind[:3] == "mlp" else node.kind.replace("embed", "input")


def main(argv: list[str] | None = None) -> int:
    """Print a line for each measurement. Returns 1 if TransformerLens's scores are not ours."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.circuits", description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu")
    add("--pairs", type=int, default=100, help="at most 100 (default: 100)")
    add("--tiny", action="store_true", help="a tiny random model, to try the code")
    add("--transformer-lens", metavar="PYTHON", help="a Python that has TransformerLens")
    add("--compared", type=int, default=1, help="the pairs that it is timed on (default: 1)")
    args = parser.parse_args(argv)
    if not 1 <= args.compared <= args.pairs <= 100:
        parser.error("--compared must be from 1 to --pairs, which is at most 100")
    setting = jobs.Setting(args.device, None, args.tiny, tiny=args.tiny)
    # By name, because another process cannot find the functions of a module that runs as a script.
    from benchmarks import circuits

    with Worker() as worker:
        estimated, exact = worker.call(circuits.heads, setting, args.pairs)
    print(
        f"The head grid: {estimated:.1f} s by attribution and {exact:.1f} s exactly, "
        f"{exact / estimated:.1f} times as long.",
        flush=True,
    )
    with Worker() as worker:
        ours, plain = worker.call(circuits.edges, setting, args.pairs, args.compared)
    print(
        f"All {len(ours.scores):,} edges by EAP: {ours.seconds:.1f} s and {ours.gigabytes:.2f} GB, "
        f"{ours.seconds / plain:.2f} times the {plain:.1f} s of plain passes.",
        flush=True,
    )
    if not args.transformer_lens:
        return 0
    with Worker(args.transformer_lens) as worker:
        theirs = worker.call(circuits.lens, setting, args.pairs, args.compared)
    gap = max(abs(score - theirs.scores[name]) for name, score in ours.scores.items())
    gap /= max(map(abs, ours.scores.values()))
    print(
        f"TransformerLens: {theirs.seconds:.0f} s, scaled from {args.compared} of the pairs, and "
        f"{theirs.gigabytes:.2f} GB: {theirs.seconds / ours.seconds:.0f} times as long. Its scores "
        f"differ from ours by at most {gap:.1e} of the largest."
    )
    return int(gap > 1e-3)


if __name__ == "__main__":
    sys.exit(main())
