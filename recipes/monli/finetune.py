"""Fine-tuning an encoder on MoNLI, resumably."""

import json
import math
import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from recipes.monli.corpus import Pair

CLASSES = ("entailment", "neutral")
WARMUP_STEPS = 20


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

    def __str__(self) -> str:
        count = f"{self.examples:,} drawn pairs" if self.examples else "the training pairs"
        stop = f", ending an epoch after validation reaches {self.enough}" * (self.enough <= 1)
        return (
            f"{self.epochs} x {count}{stop}; batches of {self.batch_size}, rate "
            f"{self.lr:g}, embeddings {'trained' if self.train_embeddings else 'frozen'}"
        )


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
    name: str, parts: dict[str, list[Pair]], tuning: Tuning, folder: Path, device: str
) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its tokenizer and the record of its training, from `folder` if they are there."""
    if not (record := folder / "training.json").exists():
        _train(name, parts, tuning, folder, device)
    net = AutoModelForSequenceClassification.from_pretrained(folder).to(device)
    return net, AutoTokenizer.from_pretrained(folder), json.loads(record.read_text())


def _load(name: str) -> Any:
    """The model with a head that names both classes: its own if that does, or else a new one."""
    torch.manual_seed(0)
    classes = [
        label.lower() for _, label in sorted(AutoConfig.from_pretrained(name).id2label.items())
    ]
    if not set(CLASSES) <= set(classes):
        classes = list(CLASSES)
    return AutoModelForSequenceClassification.from_pretrained(
        name,
        id2label=dict(enumerate(classes)),
        label2id={label: index for index, label in enumerate(classes)},
        ignore_mismatched_sizes=True,
        dtype=torch.float32,
    )


def _train(
    name: str, parts: dict[str, list[Pair]], tuning: Tuning, folder: Path, device: str
) -> None:
    net, tokenizer = _load(name).to(device), AutoTokenizer.from_pretrained(name)
    for module in net.modules():
        if isinstance(module, torch.nn.Embedding):
            module.requires_grad_(tuning.train_embeddings)
    weights = [parameter for parameter in net.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=tuning.lr, fused=True)
    history: list[dict[str, float]] = []
    folder.mkdir(parents=True, exist_ok=True)
    if (checkpoint := folder / "checkpoint.pt").exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        net.load_state_dict(saved.pop("net"))
        optimizer.load_state_dict(saved.pop("optimizer"))
        history = saved["history"]

    while True:
        epoch, began = len(history) + 1, time.perf_counter()
        ready = bool(history) and history[-1]["validation"] >= tuning.enough
        is_last = ready or epoch == tuning.epochs
        torch.manual_seed(epoch)
        rng, pairs = random.Random(epoch), parts["train"]
        if tuning.examples:
            pairs = rng.choices(pairs, k=tuning.examples)
        batches = _batches(tokenizer, pairs, tuning.batch_size, rng)
        net.train()
        losses = []
        for step, batch in enumerate(tqdm(batches, desc=f"fine-tuning, epoch {epoch}")):
            warm = min(1, (step + 1) / WARMUP_STEPS) if epoch == 1 else 1
            optimizer.param_groups[0]["lr"] = tuning.lr * warm * (1 - is_last * step / len(batches))
            loss = torch.nn.functional.cross_entropy(*_logits_and_labels(net, tokenizer, batch))
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            losses.append(loss.item())
        history.append(
            {
                "epoch": epoch,
                "loss": math.fsum(losses) / len(losses),
                "validation": accuracy(net, tokenizer, parts["validation"]),
                "seconds": time.perf_counter() - began,
            }
        )
        print(
            f"loss {history[-1]['loss']:.3f}, validation accuracy {history[-1]['validation']:.3f}"
        )
        if is_last:
            break
        state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "history": history}
        torch.save(state, partial := folder / "partial")
        partial.replace(checkpoint)

    net.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    record = {"history": history, "test": accuracy(net, tokenizer, parts["test"])}
    (partial := folder / "partial").write_text(json.dumps(record, indent=1))
    partial.replace(folder / "training.json")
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
    lengths = map(len, tokenizer([pair.sentences for pair in pairs])["input_ids"])
    keys = [length + rng.uniform(0, 3) for length in lengths]
    order = [pairs[index] for index in sorted(range(len(pairs)), key=keys.__getitem__)]
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    return rng.sample(batches, len(batches))


def _logits_and_labels(
    net: Any, tokenizer: Any, batch: list[Pair]
) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = tokenizer([pair.sentences for pair in batch], padding=True, return_tensors="pt")
    labels = [net.config.label2id[pair.label] for pair in batch]
    return net(**inputs.to(net.device)).logits, torch.tensor(labels, device=net.device)
