"""Fine-tuning an encoder on MoNLI, resumably."""

import itertools
import json
import math
import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from recipes.monli.corpus import Pair, balanced
from recipes.runs import write

CLASSES = ("entailment", "neutral")
WARMUP_STEPS = 20
STEPS_BETWEEN_SAVES = 100


@dataclass(frozen=True)
class Tuning:
    """How to fine-tune. The rate is constant until the last epoch, over which it falls to zero.

    Attributes:
        epochs: The most epochs.
        enough: Once validation accuracy reaches this, the next epoch is the last.
        examples: Draw this many pairs an epoch, if not each training pair once.
    """

    lr: float
    batch_size: int
    epochs: int
    enough: float
    train_embeddings: bool
    examples: int | None = None

    keeps_head: ClassVar[bool] = True  # if the checkpoint's own names both classes
    weight_decay: ClassVar[float] = 0.01
    largest_gradient: ClassVar[float | None] = 1.0
    passes: ClassVar[int] = 1  # a batch runs in this many groups of like length

    def batches(self, tokenizer: Any, pairs: list[Pair], epoch: int) -> list[list[Pair]]:
        """Those of an epoch, counted from 1."""
        rng = random.Random(epoch)
        if self.examples:
            pairs = rng.choices(pairs, k=self.examples)
        return _batches(tokenizer, pairs, self.batch_size, rng)

    def rate(self, epoch: int, step: int, steps: int, is_last: bool) -> float:
        """The learning rate at one of an epoch's `steps`."""
        warm = min(1, (step + 1) / WARMUP_STEPS) if epoch == 1 else 1
        decay = 1 - step / steps if is_last else 1
        return self.lr * warm * decay

    def __str__(self) -> str:
        count = f"{self.examples:,} drawn pairs" if self.examples else "the training pairs"
        stop = ""
        if self.enough <= 1:
            stop = f", ending an epoch after validation reaches {self.enough}"
        return (
            f"{self.epochs} x {count}{stop}; batches of {self.batch_size}, rate "
            f"{self.lr:g}, embeddings {'trained' if self.train_embeddings else 'frozen'}"
        )


class AuthorsTuning(Tuning):
    """A new head, plain Adam at a constant rate, and random batches of one balanced draw."""

    keeps_head = False
    weight_decay = 0.0
    largest_gradient = None
    passes = 3

    def batches(self, tokenizer: Any, pairs: list[Pair], epoch: int) -> list[list[Pair]]:
        order = balanced(pairs, self.examples or len(pairs))
        random.Random(epoch).shuffle(order)
        return [
            order[start : start + self.batch_size]
            for start in range(0, len(order), self.batch_size)
        ]

    def rate(self, epoch: int, step: int, steps: int, is_last: bool) -> float:
        return self.lr


def require_model(name: str) -> None:
    """Exit unless `name` is a model with a tokenizer that can locate words."""
    try:
        AutoConfig.from_pretrained(name)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Could not load {name}: {error}") from None
    if not tokenizer.is_fast or tokenizer.pad_token is None:
        raise SystemExit(f"{name} needs an encoder's tokenizer, with padding and offsets.")


def fine_tuned(
    name: str,
    parts: dict[str, list[Pair]],
    tuning: Tuning,
    folder: Path,
    device: str,
    *,
    bfloat16: bool = False,
) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its tokenizer and the record of its training, from `folder` if they are there."""
    record = folder / "training.json"
    if not record.exists():
        _train(name, parts, tuning, folder, device, bfloat16)
    net = AutoModelForSequenceClassification.from_pretrained(folder).to(device)
    return net, AutoTokenizer.from_pretrained(folder), json.loads(record.read_text())


def save(state: dict[str, Any], file: Path) -> None:
    """Replace `file` at once, so that an interruption never leaves half of it."""
    partial = file.with_name(f"{file.name}.partial")
    torch.save(state, partial)
    partial.replace(file)


def _load(name: str, keeps_head: bool) -> Any:
    """The model with a head that names both classes: its own if that does, or else a new one."""
    torch.manual_seed(0)
    classes = [
        label.lower() for _, label in sorted(AutoConfig.from_pretrained(name).id2label.items())
    ]
    if not (keeps_head and set(CLASSES) <= set(classes)):
        classes = list(CLASSES)
    return AutoModelForSequenceClassification.from_pretrained(
        name,
        id2label=dict(enumerate(classes)),
        label2id={label: index for index, label in enumerate(classes)},
        ignore_mismatched_sizes=True,
        dtype=torch.float32,
    )


def _train(
    name: str,
    parts: dict[str, list[Pair]],
    tuning: Tuning,
    folder: Path,
    device: str,
    bfloat16: bool,
) -> None:
    net = _load(name, tuning.keeps_head).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    for module in net.modules():
        if isinstance(module, torch.nn.Embedding):
            module.requires_grad_(tuning.train_embeddings)
    weights = [parameter for parameter in net.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(weights, tuning.lr, weight_decay=tuning.weight_decay, fused=True)
    history: list[dict[str, float]] = []
    under_way: dict[str, Any] | None = None  # the epoch that a checkpoint is in the middle of
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        net.load_state_dict(saved.pop("net"))
        optimizer.load_state_dict(saved.pop("optimizer"))
        history, under_way = saved["history"], saved.get("under_way")

    def save_checkpoint(under_way: dict[str, Any] | None) -> None:
        state = {"net": net.state_dict(), "optimizer": optimizer.state_dict()}
        save(state | {"history": history, "under_way": under_way}, checkpoint)

    while True:
        epoch = len(history) + 1
        began = time.perf_counter()
        ready = bool(history) and history[-1].get("validation", -math.inf) >= tuning.enough
        is_last = ready or epoch == tuning.epochs
        torch.manual_seed(epoch)
        losses: list[float] = []
        if under_way:
            torch.set_rng_state(under_way["random"])
            losses = under_way["losses"]
            began -= under_way["seconds"]
            under_way = None
        batches = tuning.batches(tokenizer, parts["train"], epoch)
        done, steps = len(losses), len(batches)
        net.train()
        for step in tqdm(range(done, steps), f"fine-tuning, epoch {epoch}", steps, initial=done):
            optimizer.param_groups[0]["lr"] = tuning.rate(epoch, step, steps, is_last)
            optimizer.zero_grad()
            loss = _loss(net, tokenizer, batches[step], tuning.passes, bfloat16)
            torch.autograd.backward(loss)
            if tuning.largest_gradient:
                torch.nn.utils.clip_grad_norm_(weights, tuning.largest_gradient)
            optimizer.step()
            losses.append(loss.item())
            if len(losses) % STEPS_BETWEEN_SAVES == 0:
                state = {"losses": losses, "random": torch.get_rng_state()}
                save_checkpoint(state | {"seconds": time.perf_counter() - began})
        row = {"epoch": epoch, "loss": math.fsum(losses) / steps}
        message = f"loss {row['loss']:.3f}"
        if "validation" in parts:
            row["validation"] = accuracy(net, tokenizer, parts["validation"])
            message += f", validation accuracy {row['validation']:.3f}"
        history.append(row | {"seconds": time.perf_counter() - began})
        print(message)
        if is_last:
            break
        save_checkpoint(None)

    net.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    record = {"history": history, "test": accuracy(net, tokenizer, parts["test"])}
    write(folder / "training.json", json.dumps(record, indent=1))
    checkpoint.unlink(missing_ok=True)


def accuracy(net: Any, tokenizer: Any, pairs: list[Pair]) -> float:
    """The share of `pairs` whose label the model gives."""
    net.eval()
    hits = 0
    with torch.no_grad():
        for batch in _batches(tokenizer, pairs, 32, random.Random(0)):
            logits, labels = _logits_and_labels(net, tokenizer, batch)
            hits += int((logits.argmax(-1) == labels).sum())
    return hits / len(pairs)


def _batches(tokenizer: Any, pairs: list[Pair], size: int, rng: random.Random) -> list[list[Pair]]:
    """Batches of like length, in random order. A little noise mixes the templates in a batch."""
    keys = [length + rng.uniform(0, 3) for length in _lengths(tokenizer, pairs)]
    order = [pairs[index] for index in sorted(range(len(pairs)), key=lambda index: keys[index])]
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    return rng.sample(batches, len(batches))


def _loss(net: Any, tokenizer: Any, batch: list[Pair], passes: int, bfloat16: bool) -> torch.Tensor:
    """The batch's mean cross-entropy. Running it in several passes saves a CPU the padding."""
    groups = _by_length(tokenizer, batch, passes if net.device.type == "cpu" else 1)
    with torch.autocast(net.device.type, torch.bfloat16, enabled=bfloat16):
        outputs = [_logits_and_labels(net, tokenizer, group) for group in groups]
    logits = torch.cat([group_logits for group_logits, _ in outputs])
    labels = torch.cat([group_labels for _, group_labels in outputs])
    return torch.nn.functional.cross_entropy(logits.float(), labels)


def _by_length(tokenizer: Any, batch: list[Pair], count: int) -> list[list[Pair]]:
    """`batch` in the `count` groups that need the least padding."""
    if not 1 < count <= len(batch):
        return [batch]
    rows = sorted(zip(_lengths(tokenizer, batch), batch, strict=True), key=lambda row: row[0])
    lengths = [length for length, _ in rows]
    pairs = [pair for _, pair in rows]

    def padded_tokens(bounds: list[int]) -> int:
        return sum((end - start) * lengths[end - 1] for start, end in itertools.pairwise(bounds))

    every_cut = itertools.combinations(range(1, len(rows)), count - 1)
    best = min(([0, *cuts, len(rows)] for cuts in every_cut), key=padded_tokens)
    return [pairs[start:end] for start, end in itertools.pairwise(best)]


def _lengths(tokenizer: Any, pairs: list[Pair]) -> list[int]:
    return [len(ids) for ids in tokenizer([pair.text for pair in pairs])["input_ids"]]


def _logits_and_labels(
    net: Any, tokenizer: Any, batch: list[Pair]
) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = tokenizer([pair.text for pair in batch], padding=True, return_tensors="pt")
    labels = [net.config.label2id[pair.label] for pair in batch]
    return net(**inputs.to(net.device)).logits, torch.tensor(labels, device=net.device)
