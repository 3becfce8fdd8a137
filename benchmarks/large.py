"""Two searches on the 8B shape, with random weights: `locate`, and a grid of 320 fits."""

from typing import Any

import intervene as iv
from benchmarks import examples as data, jobs
from benchmarks.timing import now, peak_memory

_GRID_STEPS, _GRID_BATCH, _GRID_RANKS = 1792, 16, (1, 2, 4, 8, 16)
_TIMED_EXAMPLES = 8 * _GRID_BATCH


def search(setting: jobs.Setting) -> str:
    """Time a whole `iv.locate` with its defaults, on 150 training pairs of 17 tokens."""
    net, _ = jobs.load("llama", setting)
    examples = data.random_prompts(net.config.vocab_size, lambda _: 5 if setting.tiny else 17)
    options: dict[str, Any] = {"epochs": 2} if setting.tiny else {}
    began = now()
    found = iv.locate(
        iv.IntervenableModel(net), examples[:150], examples[150:], progress=False, **options
    )
    return (
        f"`locate` screened {len(found.screen.rows):,} sites and trained {len(found.rows)} cells "
        f"in {now() - began:.0f} s, with {peak_memory() / 1e9:.1f} GB."
    )


def grid_of_fits(setting: jobs.Setting) -> str:
    """Time causalab's job: 64 sites by 5 ranks, each for 1,792 steps of 16 prompts of 5 tokens.

    The sites are each block's output at the last two tokens. One call of 8 steps is timed whole,
    and the other steps are scaled from the time that 16 more add.
    """
    net, _ = jobs.load("llama", setting)
    model = iv.IntervenableModel(net)
    examples = data.random_prompts(net.config.vocab_size, lambda _: 5)
    train, test = examples[:_TIMED_EXAMPLES], examples[-_GRID_BATCH:]
    ranks = [rank for rank in _GRID_RANKS if rank < net.config.hidden_size]
    options: dict[str, Any] = {"tokens": [-2, -1], "batch_size": _GRID_BATCH, "progress": False}
    iv.sweep_das(model, test, test, layers=1, ranks=ranks, epochs=1, **options)  # a warm-up
    seconds = []
    for epochs in 1, 3:
        began = now()
        sweep = iv.sweep_das(model, train, test, ranks=ranks, epochs=epochs, **options)
        seconds.append(now() - began)
    steps = len(train) // _GRID_BATCH
    one_step = (seconds[1] - seconds[0]) / (2 * steps)
    minutes = (seconds[0] + one_step * (_GRID_STEPS - steps)) / 60
    return (
        f"{len(sweep.rows)} fits of {_GRID_STEPS:,} steps: {minutes:.1f} minutes, scaled from "
        f"{one_step:.3f} s a step, with {peak_memory() / 1e9:.1f} GB."
    )
