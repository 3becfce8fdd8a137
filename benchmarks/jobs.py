"""The jobs that are timed. Every contender gets the same token ids, order and starting rotation."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import intervene as iv
from recipes import ioi
from recipes.monli import corpus

Ids = dict[str, Tensor]
NAMES = ("fit", "sweep", "long-sweep", "bert", "grid", "smollm", "llama-fit", "llama-sweep")
CHECKPOINTS = {
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
# Shapes for random weights, which need no download.
_LLAMA = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "bert": {"model_type": "bert"},
    "smollm": {"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True}
    | dict(zip(_LLAMA.split(), (576, 1536, 30, 9, 3), strict=True)),
    "llama": {"model_type": "llama", "vocab_size": 128256}
    | dict(zip(_LLAMA.split(), (4096, 14336, 32, 32, 8), strict=True)),
}


@dataclass(frozen=True)
class Setting:
    """Where and on what to run.

    Attributes:
        dtype: The default is float32, or bfloat16 for the 8B shape.
        random: Whether to use random weights and prompts.
        monli: The folder of MoNLI's files. Those that it lacks are downloaded.
    """

    device: str
    dtype: str | None
    random: bool
    monli: Path


@dataclass(frozen=True)
class Job:
    """Fits at the output of some blocks, or with `rank=0` a patching grid over them.

    Attributes:
        timed_layers: Those at which a peer is timed. Their mean is that of `layers`.
        timed_steps: The steps, or cells of a grid, for which it is timed at each.
        our_steps: The steps for which our tuned path is timed, if not all.
    """

    title: str
    net: Any
    examples: list[iv.Example] = field(repr=False)
    layers: tuple[int, ...]
    timed_layers: tuple[int, ...]
    timed_steps: int
    seeds: tuple[int, ...] = (0,)
    rank: int = 1
    epochs: int = 10
    batch_size: int = 20
    lr: float = 1e-2
    our_steps: int | None = None

    @property
    def is_causal(self) -> bool:
        """Whether the model predicts from its last token. Otherwise it classifies by its first."""
        return bool(self.net.can_generate())

    @property
    def token(self) -> int:
        """Where a fit swaps."""
        return -1 if self.is_causal else 0

    @property
    def blocks(self) -> str:
        """The path of the model's list of blocks."""
        paths = {"gpt2": "transformer.h", "bert": "bert.encoder.layer", "llama": "model.layers"}
        return paths[self.net.config.model_type]

    @property
    def steps(self) -> int:
        """The steps of one fit, or the tokens of a grid."""
        if not self.rank:
            return len(self.examples[0].base["input_ids"])
        return self.epochs * -(-len(self.examples) // self.batch_size)

    def start(self, seed: int) -> iv.Rotation:
        """The rotation from which a fit begins."""
        names = sorted({name for example in self.examples for name in example.sources})
        return iv.Rotation(self.net.config.hidden_size, dict.fromkeys(names, self.rank), seed=seed)


def build(name: str, setting: Setting) -> Job:
    """One of `NAMES`."""
    family = name.partition("-")[0] if name.startswith(tuple(SHAPES)) else "gpt2"
    net, tokenizer = _load(family, setting)
    depth, vocabulary = net.config.num_hidden_layers, net.config.vocab_size
    layer, title = depth * 2 // 3, {"gpt2": "GPT-2", "smollm": "SmolLM2", "llama": "8B shape"}
    if name == "bert":
        examples = _pairs(tokenizer, setting.monli, vocabulary)
        job = Job("BERT, two variables of rank 256", net, examples, (layer,), (layer,), 6)
        return replace(job, rank=256, epochs=5, batch_size=32, our_steps=24)

    if name == "long-sweep":
        examples = _random_prompts(vocabulary, lambda _: 128)
    elif tokenizer is None:
        examples = _random_prompts(vocabulary, lambda i: 17 if name == "grid" else 15 + 2 * (i % 4))
    else:
        examples = _indirect_objects(tokenizer, flips=200 if name == "grid" else 100)
    job = Job(f"{title[family]}, one fit", net, examples, (layer,), (layer,), 8)
    every = replace(
        job, layers=tuple(range(depth)), timed_layers=(depth // 4, depth - 1 - depth // 4)
    )
    if name == "grid":
        examples = [example for example in examples if len(example.base["input_ids"]) == 17][:20]
        text = f"GPT-2, patching {depth} layers x 17 tokens on 20 pairs"
        return replace(every, title=text, examples=examples, rank=0, timed_steps=8)
    if name.endswith("sweep"):
        text = f"{title[family]}, {depth} layers x 3 seeds" + ", 128 tokens" * (
            name == "long-sweep"
        )
        return replace(
            every, title=text, seeds=(0, 1, 2), timed_steps=2 if name == "long-sweep" else 5
        )
    return job


def _load(family: str, setting: Setting) -> tuple[Any, Any]:
    torch.manual_seed(0)
    dtype = getattr(torch, setting.dtype or ("bfloat16" if family == "llama" else "float32"))
    kind: Any = transformers.AutoModelForCausalLM
    if family == "bert":
        kind = transformers.AutoModelForSequenceClassification
    if setting.random or family not in CHECKPOINTS:
        with torch.device(setting.device):
            net = kind.from_config(transformers.AutoConfig.for_model(**SHAPES[family]), dtype=dtype)
        return net.eval().requires_grad_(False), None
    net = kind.from_pretrained(CHECKPOINTS[family], dtype=dtype).to(setting.device)
    for weight in net.parameters():  # out of the mapped file, so that no contender waits for it
        weight.data = weight.data.clone()
    return net.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(
        CHECKPOINTS[family]
    )


def _indirect_objects(tokenizer: Any, flips: int) -> list[iv.Example]:
    def ids(text: str) -> Ids:
        return {"input_ids": torch.tensor(tokenizer.encode(text))}

    return [
        iv.Example(
            ids(example.base),
            {"X": ids(example.sources["slot"])},
            tokenizer.encode(example.label)[0],
            base_label=tokenizer.encode(example.base_label)[0],
        )
        for example in ioi.make_examples(ioi.TRAIN_NAMES, count=200, flips=flips, seed=0)
    ]


def _random_prompts(vocabulary: int, length: Callable[[int], int]) -> list[iv.Example]:
    draw, examples = torch.Generator().manual_seed(0), []
    for index in range(200):
        base, source = torch.randint(vocabulary, (2, length(index)), generator=draw)
        sources = {"X": {"input_ids": source}}
        examples.append(
            iv.Example({"input_ids": base}, sources, int(source[0]), base_label=int(base[0]))
        )
    return examples


def _pairs(tokenizer: Any, folder: Path, vocabulary: int) -> list[iv.Example]:
    """24,000 examples, which swap one variable, the other, or both, with arbitrary labels."""
    rng, pool = random.Random(0), list[Ids]()
    if tokenizer is None:
        for _ in range(2678):
            ids = torch.tensor(rng.choices(range(1, vocabulary), k=rng.randint(15, 39)))
            pool.append({"input_ids": ids, "token_type_ids": torch.zeros_like(ids)})
    else:
        corpus.download(folder)
        for pair in corpus.read(folder):
            found = tokenizer(*pair.sentences)
            pool.append({key: torch.tensor(found[key]) for key in ("input_ids", "token_type_ids")})
    return [
        iv.Example(rng.choice(pool), {n: rng.choice(pool) for n in ("X", "Y", "XY")[i % 3]}, i % 2)
        for i in range(24_000)
    ]
