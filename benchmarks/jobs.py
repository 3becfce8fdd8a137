"""The jobs that are timed. Every contender gets the same token ids, order and starting rotation."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers

import intervene as iv
from benchmarks import examples as data

# A layer, and a token's index or a region's name.
Cell = tuple[int, int | str]
NAMES = tuple("fit sweep long-sweep bert grid causalgym smollm llama-fit llama-sweep".split())
CHECKPOINTS = {
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "pythia": "EleutherAI/pythia-70m",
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
    "pythia": {"model_type": "gpt_neox", "vocab_size": 50304}
    | dict(zip(_LLAMA.split()[:4], (512, 2048, 6, 8), strict=True)),
}
TINY = {"vocab_size": 50, "initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0} | dict(
    zip(_LLAMA.split(), (16, 24, 4, 2, 2), strict=True)
)


@dataclass(frozen=True)
class Setting:
    """Where and on what to run.

    Attributes:
        dtype: The default is float32, or bfloat16 for the 8B shape.
        random: Whether to use random weights and prompts.
        monli: The folder of MoNLI's files. Those that it lacks are downloaded.
        causalgym: The same for CausalGym's templates.
        tiny: Whether to shrink the random models and the jobs, to try the code in seconds.
    """

    device: str
    dtype: str | None
    random: bool
    monli: Path = Path("runs/monli-data")
    causalgym: Path = Path("runs/causalgym/data")
    tiny: bool = False

    def dtype_of(self, family: str) -> torch.dtype:
        """The precision of one of `SHAPES`."""
        dtype: torch.dtype = getattr(
            torch, self.dtype or ("bfloat16" if family == "llama" else "float32")
        )
        return dtype


@dataclass(frozen=True)
class Job:
    """Fits at the output of some blocks, or with `rank=0` a patching grid over them.

    Attributes:
        timed_layers: Those at which a peer is timed. Their mean is that of `layers`.
        timed_steps: The steps, or cells of a grid, for which it is timed at each.
        our_steps: The steps for which our tuned path is timed, if not all.
        regions: The spans at whose last token the fits swap, if not at `token`.
        test: The examples on which every contender takes each fit's log-odds.
        tolerance: How far two contenders' losses and log-odds may differ in float32.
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
    schedule: str = "constant"
    warmup: float = 0.0
    shuffle: bool = True
    regions: tuple[str, ...] = ()
    test: list[iv.Example] = field(default_factory=list, repr=False)
    tolerance: float = 1e-3

    @property
    def is_causal(self) -> bool:
        """Whether the model predicts from its last token. Otherwise it classifies by its first."""
        return bool(self.net.can_generate())

    @property
    def token(self) -> int:
        """Where a fit swaps."""
        return -1 if self.is_causal else 0

    @property
    def cells(self) -> list[Cell]:
        """The site of each fit of one seed. A grid has one entry for all tokens of a layer."""
        tokens: tuple[int | str, ...] = self.regions or (self.token,)
        return [(layer, token) for layer in self.layers for token in tokens]

    @property
    def timed_cells(self) -> list[Cell]:
        """One for each of `timed_layers`: at the first region, and then at the last."""
        tokens = self.cells[0][1], self.cells[-1][1]
        return list(zip(self.timed_layers, tokens, strict=False))

    @property
    def blocks(self) -> str:
        """The path of the model's list of blocks."""
        paths = {"gpt2": "transformer.h", "bert": "bert.encoder.layer", "llama": "model.layers"}
        paths["gpt_neox"] = "gpt_neox.layers"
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
    job = _full_size(name, setting)
    if not setting.tiny:
        return job
    job = replace(job, examples=job.examples[:60], test=job.test[:10], epochs=min(job.epochs, 3))
    timed_steps = job.steps if job.test else 4
    return replace(
        job, rank=min(job.rank, 4), timed_steps=timed_steps, our_steps=job.our_steps and 4
    )


def _full_size(name: str, setting: Setting) -> Job:
    if name == "causalgym":
        return _causalgym(setting)
    family = name.partition("-")[0] if name.startswith(tuple(SHAPES)) else "gpt2"
    net, tokenizer = load(family, setting)
    depth, vocabulary = net.config.num_hidden_layers, net.config.vocab_size
    layer, title = depth * 2 // 3, {"gpt2": "GPT-2", "smollm": "SmolLM2", "llama": "8B shape"}
    if name == "bert":
        examples = data.sentence_pairs(tokenizer, setting.monli, vocabulary)
        job = Job("BERT, two variables of rank 256", net, examples, (layer,), (layer,), 6)
        return replace(job, rank=256, epochs=5, batch_size=32, our_steps=24)

    if name == "long-sweep":
        examples = data.random_prompts(vocabulary, lambda _: 128)
    elif tokenizer is None:
        examples = data.random_prompts(
            vocabulary, lambda i: 17 if name == "grid" else 15 + 2 * (i % 4)
        )
    else:
        examples = data.indirect_objects(tokenizer, flips=200 if name == "grid" else 100)
    job = Job(f"{title[family]}, one fit", net, examples, (layer,), (layer,), 8)
    every = replace(job, layers=tuple(range(depth)), timed_layers=_quartiles(depth))
    if name == "grid":
        examples = [example for example in examples if len(example.base["input_ids"]) == 17][:20]
        text = f"GPT-2, patching {depth} layers x 17 tokens on 20 pairs"
        return replace(every, title=text, examples=examples, rank=0, timed_steps=8)
    if name.endswith("sweep"):
        text = f"{title[family]}, {depth} layers x 3 seeds"
        if name == "long-sweep":
            text += ", 128 tokens"
        return replace(
            every, title=text, seeds=(0, 1, 2), timed_steps=2 if name == "long-sweep" else 5
        )
    return job


def _causalgym(setting: Setting) -> Job:
    """The published protocol for DAS. A peer is timed on two whole cells, tests included."""
    net, tokenizer = load("pythia", setting)
    if tokenizer is None:
        examples = data.random_minimal_pairs(net.config.vocab_size)
    else:
        examples = data.causalgym(iv.IntervenableModel(net, tokenizer=tokenizer), setting.causalgym)
    depth, regions = net.config.num_hidden_layers, tuple(examples[0].base.spans)
    return Job(
        f"Pythia-70m, CausalGym's {data.TASK}, {depth} layers x {len(regions)} regions",
        net,
        examples[:400],
        layers=tuple(range(depth)),
        timed_layers=_quartiles(depth),
        timed_steps=100,
        epochs=1,
        batch_size=4,
        lr=5e-3,
        schedule="linear",
        warmup=0.1,
        shuffle=False,
        regions=regions,
        test=examples[400:],
        # The trained model's logits are over 1,000, where float32 has steps of 1e-4.
        tolerance=1e-3 if tokenizer is None else 5e-3,
    )


def _quartiles(depth: int) -> tuple[int, int]:
    return depth // 4, depth - 1 - depth // 4


def load(family: str, setting: Setting) -> tuple[Any, Any]:
    """One of `SHAPES`, frozen, with its tokenizer unless its weights are random."""
    torch.manual_seed(0)
    dtype = setting.dtype_of(family)
    kind: Any = transformers.AutoModelForCausalLM
    if family == "bert":
        kind = transformers.AutoModelForSequenceClassification
    if setting.random or family not in CHECKPOINTS:
        shape: dict[str, Any] = SHAPES[family] | (TINY if setting.tiny else {})
        with torch.device(setting.device):
            net = kind.from_config(transformers.AutoConfig.for_model(**shape), dtype=dtype)
        return net.eval().requires_grad_(False), None
    net = kind.from_pretrained(CHECKPOINTS[family], dtype=dtype).to(setting.device)
    for weight in net.parameters():  # out of the mapped file, so that no contender waits for it
        weight.data = weight.data.clone()
    return net.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(
        CHECKPOINTS[family]
    )
