"""Each row gives what it gives alone, in any family, however it is padded and batched."""

import functools
import random
from dataclasses import dataclass

import pytest
import torch
import transformers
from torch.testing import assert_close

import intervene as iv
from tests.support import families, zoo

close = functools.partial(assert_close, atol=3e-4, rtol=3e-4)
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0}
# Models that need more than a mask: the model type, head, options and the path of a block.
UNUSUAL = {
    "rwkv": ("rwkv", "CausalLM", {}, "rwkv.blocks.1"),
    "fnet": ("fnet", "SequenceClassification", {}, "fnet.encoder.layer.1"),
    "convbert": ("convbert", "MaskedLM", {"embedding_size": 16}, "convbert.encoder.layer.1"),
    "bart decoder": ("bart", "CausalLM", families.HALVES, "model.decoder.layers.1"),
    "gpt2 classifier": ("gpt2", "SequenceClassification", {}, "transformer.h.1"),
    "sliding window": (
        "mistral",
        "CausalLM",
        families.GROUPED | {"sliding_window": 3},
        "model.layers.1",
    ),
    "dynamic rope": (
        "llama",
        "CausalLM",
        {"max_position_embeddings": 4, "rope_scaling": DYNAMIC_ROPE},
        "model.layers.1",
    ),
}
USUAL = [*families.DECODERS, "bert", "roberta", "distilbert", "modernbert", "t5", "bart"]
pytestmark = pytest.mark.filterwarnings("ignore:A sequence is longer than the model's context")


@functools.cache
def wrapped(name):
    """The model, and the path of a block whose tokens are the input's."""
    if name in UNUSUAL:
        model_type, head, options, path = UNUSUAL[name]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **families.COMMON | options)
        net = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
    else:
        net, path = families.build(name), f"{families.FAMILIES[name].stacks[0].blocks}.1"
    return iv.IntervenableModel(net, tokenizer=zoo.tokenizer()), path


@dataclass
class Case:
    """Rows of token ids with a source for each, and a way to batch them."""

    name: str
    bases: list
    sources: list
    side: str  # "text" leaves the padding to the library
    spare: int  # how many columns are padding in every row
    batch_size: int

    @property
    def model(self):
        return wrapped(self.name)[0]

    @property
    def generates(self):
        head = UNUSUAL[self.name][1] if self.name in UNUSUAL else families.FAMILIES[self.name].head
        return head in ("CausalLM", "Seq2SeqLM")

    def site(self, token):
        return iv.Site.module(wrapped(self.name)[1], token=token)

    def batches(self):
        rows = range(len(self.bases))
        return [rows[at : at + self.batch_size] for at in rows[:: self.batch_size]]

    def alone(self, row, *, with_decoder=True):
        return self._with_decoder({"input_ids": torch.tensor([row])}, with_decoder)

    def padded(self, rows, *, as_tensors=False, with_decoder=True):
        if self.side == "text" and not as_tensors:
            return [" ".join(zoo.WORDS[token] for token in row) for row in rows]
        width = max(map(len, rows)) + self.spare
        ids = torch.ones(len(rows), width, dtype=torch.long)
        for number, (target, row) in enumerate(zip(ids, rows, strict=True)):
            start = {"left": width - len(row), "both": (width - len(row)) // 2}.get(self.side, 0)
            columns = list(range(start, start + len(row)))
            if self.side == "gaps":
                columns = sorted(random.Random(number).sample(range(width), len(row)))
            target[columns] = torch.tensor(row)
        inputs = {"input_ids": ids, "attention_mask": (ids != 1).long()}
        return self._with_decoder(inputs, with_decoder)

    def _with_decoder(self, inputs, is_wanted):
        if not (is_wanted and self.model.net.config.is_encoder_decoder):
            return inputs
        return inputs | {"decoder_input_ids": torch.full((len(inputs["input_ids"]), 1), 2)}


def drawn(seed):
    """Every family in turn, with drawn lengths, padding and batch size."""
    draw, names = random.Random(seed), [*UNUSUAL, *UNUSUAL, *USUAL]

    def rows():
        firsts = draw.sample(range(4, 24), 4)  # equal rows would get different noise
        return [[x, *draw.choices(range(4, 24), k=draw.randint(0, 6))] for x in firsts]

    side = draw.choice(["text", "left", "left", "right", "both", "gaps"])
    name = names[seed % len(names)]
    return Case(name, rows(), rows(), side, draw.choice([0, 0, 2]), draw.randint(1, 4))


CASES = [drawn(seed) for seed in range(2 * (2 * len(UNUSUAL) + len(USUAL)))]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}, {case.side}")
VECTORS = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))


def edits_for(case, rows, sources):
    every = case.site(None)
    noise = iv.Noise(every, 0.3, seed=0)
    return [iv.Swap(case.site(-1), sources), iv.Add(every, VECTORS[list(rows)]), noise]


def real_logits(logits, inputs, row, case):
    """A row's logits, without those at padding."""
    if logits.ndim == 2 or case.model.net.config.is_encoder_decoder:
        return logits[row]
    if isinstance(inputs, list):
        return logits[row, : len(inputs[row].split())]
    return logits[row, inputs["attention_mask"][row] == 1]


@every_case
@torch.no_grad()
def test_a_call(case):
    read = {"h": case.site(None)}
    for rows in case.batches():
        bases, sources = (case.padded([x[i] for i in rows]) for x in (case.bases, case.sources))
        together = case.model(bases, edits_for(case, rows, sources), read=read)
        for at, row in enumerate(rows):
            edits = edits_for(case, [row], case.alone(case.sources[row]))
            alone = case.model(case.alone(case.bases[row]), edits, read=read)
            close(real_logits(together.output.logits, bases, at, case), alone.output.logits[0])
            close(together.reads["h"][at, : together.counts["h"][at]], alone.reads["h"][0])


@every_case
@torch.no_grad()
def test_editing(case):
    for rows in case.batches():
        bases = case.padded([case.bases[row] for row in rows], as_tensors=True)
        sources = case.padded([case.sources[row] for row in rows])
        with case.model.editing(edits_for(case, rows, sources)):
            logits = case.model.net(**bases).logits
        for at, row in enumerate(rows):
            edits = edits_for(case, [row], case.alone(case.sources[row]))
            alone = case.model(case.alone(case.bases[row]), edits).output.logits
            close(real_logits(logits, bases, at, case), alone[0])


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case.generates],
    ids=lambda case: f"{case.name}, {case.side}",
)
@torch.no_grad()
def test_generate(case):
    options = {"max_new_tokens": 3, "do_sample": False, "suppress_tokens": [1, 3]}
    options |= {"return_dict_in_generate": True, "output_logits": True, "forced_eos_token_id": None}
    options |= {"use_cache": False} if case.name == "dynamic rope" else {}
    model, read = case.model, {"h": case.site(None)}
    for rows in case.batches():
        bases = [case.bases[row] for row in rows]
        edits = edits_for(case, rows, case.padded([case.sources[row] for row in rows]))
        prompts = case.padded(bases, with_decoder=False)
        together = model.generate(prompts, edits, read=read, **options)
        with model.editing(edits):
            tensors = case.padded(bases, as_tensors=True, with_decoder=False)
            in_block = model.net.generate(**tensors, **options)
        for at, row in enumerate(rows):
            edits = edits_for(case, [row], case.alone(case.sources[row]))
            prompt = case.alone(case.bases[row], with_decoder=False)
            alone = model.generate(prompt, edits, read=read, **options)
            for output in (together.output, in_block):
                close(torch.stack(output.logits)[:, at], torch.stack(alone.output.logits)[:, 0])
            close(together.reads["h"][at, : together.counts["h"][at]], alone.reads["h"][0])
            assert together.tokens[at] == alone.tokens[0]


@every_case
def test_collect_and_steer(case):
    model, site = case.model, case.site(-1)
    options = {"batch_size": case.batch_size, "progress": False}

    def alone(rows):
        with torch.no_grad():
            return torch.cat([model(case.alone(row), read={"h": site}).reads["h"] for row in rows])

    bases, sources = ([torch.tensor(row) for row in rows] for rows in (case.bases, case.sources))
    collected = iv.collect(model, bases, {"h": site}, **options)["h"]
    close(collected.flatten(1), alone(case.bases).flatten(1))
    steering = iv.steer(model, [*zip(bases, sources, strict=True)], site, **options)
    close(steering.edits[0].vector, (alone(case.bases) - alone(case.sources)).mean(0).flatten())


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case.generates],
    ids=lambda case: f"{case.name}, {case.side}",
)
def test_a_dataset(case):
    model, site, label = case.model, case.site(-1), 5
    noise = iv.Noise(case.site(None), 0.3, seed=0)
    pairs = list(zip(case.bases, case.sources, strict=True))
    examples = [iv.Example(torch.tensor(b), {"X": torch.tensor(s)}, label) for b, s in pairs]
    edits = [iv.Swap(site, iv.SourceOf("X")), noise]
    options = {"batch_size": case.batch_size, "metric": "cross_entropy", "progress": False}
    expected = []
    for base, source in pairs:
        base_text, source_text = (" ".join(zoo.WORDS[x] for x in row) for row in (base, source))
        with torch.no_grad():
            logits = model(base_text, [iv.Swap(site, source_text), noise]).output.logits
        expected.append(-logits[0, -1].log_softmax(0)[label])
    for replay in (True, False):
        scores = iv.evaluate(model, edits, examples, replay=replay, **options).scores
        close(scores, torch.stack(expected))


def test_equal_rows_get_other_noise_in_a_call_and_in_a_dataset():
    model, noise = wrapped("gpt2")[0], iv.Noise(iv.Site("block_output", layer=0), seed=0)
    with torch.no_grad():
        logits = model(["the cat sat"] * 3, noise).output.logits[:, -1]
    expected = -logits.log_softmax(1)[:, 5]
    assert len(expected.unique()) == 3
    examples = [iv.Example("the cat sat", label=5)] * 3
    options = {"metric": "cross_entropy", "batch_size": 1, "progress": False}
    close(iv.evaluate(model, noise, examples, **options).scores, expected)


@torch.no_grad()
def test_noise_on_attention_weights_ignores_the_longest_row():
    model = iv.IntervenableModel(families.build("llama", "eager"), tokenizer=zoo.tokenizer())
    noise = iv.Noise(iv.Site("attention_weights", layer=0), seed=0)
    together = model(["the cat", "the dog sat on a mat"], noise).output.logits
    close(together[0, :2], model("the cat", noise).output.logits[0])
