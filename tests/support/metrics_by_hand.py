"""Each metric from its definition, with forward hooks and one unpadded run for each answer."""

import contextlib
import functools
import random
from dataclasses import dataclass

import torch
import transformers

import intervene as iv
from tests.support import families, zoo

PLAIN_WORDS = zoo.WORDS[4:24]
COLUMNS = {"X": slice(0, 6), "Y": slice(6, 11)}


@dataclass
class Setup:
    """A model with a site. `module` gives that site's activation, and `tokens` slices a prompt."""

    net: torch.nn.Module
    tokenizer: object
    site: iv.Site
    module: torch.nn.Module
    tokens: slice

    def __post_init__(self):
        self.model = iv.IntervenableModel(self.net, tokenizer=self.tokenizer)
        self.rotation = iv.Rotation(zoo.WIDTH, {"X": 6, "Y": 5}, seed=1)
        self.alignment = iv.Alignment({self.site: self.rotation})
        self.is_masked = "Masked" in type(self.net).__name__
        self.classifies = "Classification" in type(self.net).__name__

    def evaluate(self, examples, metric, **options):
        options = {"batch_size": 4, "progress": False, **options}
        return iv.evaluate(self.model, self.alignment, examples, metric=metric, **options)

    def forms(self, answer):
        """The ids of each form of an answer."""
        if isinstance(answer, iv.AnyOf):
            return [form for member in answer.answers for form in self.forms(member)]
        if not isinstance(answer, str):
            return [tuple(answer) if isinstance(answer, list) else (answer,)]
        if self.classifies:
            return [tuple(i for i, name in self.net.config.id2label.items() if name == answer)]
        return [tuple(zoo.WORDS.index(word) for word in answer.split())]

    def logits(self, example, answer, edited):
        """`[len(answer), classes]`: the logits that predict each id of `answer`."""
        with self.swapped(example) if edited else contextlib.nullcontext():
            logits = self.run(example.base, answer[:-1])
        if self.is_masked:
            ids = torch.tensor(self.tokenizer(example.base).input_ids)
            return logits[ids == self.tokenizer.mask_token_id]
        return logits[None] if self.classifies else logits[-len(answer) :]

    def run(self, text, given=()):
        ids = self.tokenizer(text).input_ids
        if self.net.config.is_encoder_decoder:
            start = torch.tensor([[self.net.config.decoder_start_token_id, *given]])
            return self.net(input_ids=torch.tensor([ids]), decoder_input_ids=start).logits[0]
        return self.net(torch.tensor([ids if self.is_masked else [*ids, *given]])).logits[0]

    def positions(self, text):
        length = 1 if self.site.stack == "decoder" else len(self.tokenizer(text).input_ids)
        return list(range(length)[self.tokens])

    @contextlib.contextmanager
    def swapped(self, example):
        values, here = {}, self.positions(example.base)
        for name, source in example.sources.items():
            seen = []
            with self.module.register_forward_hook(lambda m, args, out, to=seen: to.append(out)):
                self.run(source)
            values[name] = seen[0][0, self.positions(source)]

        def edit(h):
            new = h.clone()
            for name, value in values.items():
                q = self.rotation.matrix[:, COLUMNS[name]]
                new[0, here] = new[0, here] + (value - h[0, here]) @ q @ q.T
            return new

        with zoo.hooked(self.module, "output", edit):
            yield

    def greedy(self, example, count, edited=True):
        """The ids from `net.generate`. With no cache, the hook sees the prompt at every step."""
        ids = torch.tensor([self.tokenizer(example.base).input_ids])
        options = {"max_new_tokens": count, "do_sample": False, "use_cache": False}
        with torch.no_grad(), self.swapped(example) if edited else contextlib.nullcontext():
            output = self.net.generate(ids, attention_mask=torch.ones_like(ids), **options)[0]
        return output[1 if self.net.config.is_encoder_decoder else ids.shape[1] :].tolist()

    def metrics(self, example, edited=True):
        """The value of each metric that suits `example`."""
        logits = functools.cache(lambda form, edited: self.logits(example, form, edited))

        def log_p(answer, edited=edited):
            forms = {*self.forms(answer)}
            # A text that begins with the longer of two forms is one outcome, not two.
            forms = [x for x in forms if not any(x[:n] in forms for n in range(len(x)))]
            each = [logits(x, edited).log_softmax(1)[range(len(x)), x].sum() for x in forms]
            return torch.stack(each).logsumexp(0)

        is_numeric = isinstance(example.label, float)
        first, second = example.choices if is_numeric else (example.label, example.base_label)
        difference = log_p(first) - log_p(second)
        values = {
            "logit_difference": difference,
            "probability_difference": log_p(first).exp() - log_p(second).exp(),
            "log_odds": difference - log_p(first, False) + log_p(second, False),
        }
        if is_numeric:
            return values | {"squared_error": (difference - example.label) ** 2}
        forms = self.forms(first)
        if example.choices:
            is_right = max(example.choices, key=lambda choice: log_p(choice).item()) == first
        else:
            is_right = any(tuple(logits(x, edited).argmax(1).tolist()) == x for x in forms)
        before, after = (
            torch.distributions.Categorical(logits=logits(forms[0], x)) for x in (False, edited)
        )
        return values | {
            "accuracy": torch.tensor(float(is_right)),
            "probability": log_p(first).exp(),
            "cross_entropy": -log_p(first),
            "kl": torch.distributions.kl_divergence(before, after).sum(),
        }

    def table(self, examples, edited=True):
        """For each metric, the value of each example."""
        rows = [self.metrics(example, edited) for example in examples]
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def prompts(self, count=6, masks=1):
        """Examples with no label yet, of several lengths, that swap X, Y or both."""
        rng = random.Random(0)

        def text():
            words = rng.choices(PLAIN_WORDS, k=rng.randint(3, 7))
            if self.is_masked:
                words.insert(rng.randint(0, len(words)), " ".join(["[MASK]"] * masks))
            return " ".join(words)

        swaps = ("X", "Y", "XY")
        return [iv.Example(text(), {x: text() for x in swaps[i % 3]}, 0) for i in range(count)]


@functools.cache
def setup(name):
    if name in ("gpt2", "llama"):
        net, tokens = zoo.build(name), slice(-1 if name == "gpt2" else -2, None)
        site = iv.Site("block_output", layer=0, token=tokens)
        return Setup(net, zoo.tokenizer(), site, zoo.place(net, "block_output", 0)[0], tokens)
    if name in ("encoder", "decoder"):
        net = families.build("bart", vocab_size=len(zoo.WORDS))
        layer, tokens = (1, slice(-2, None)) if name == "encoder" else (2, slice(None))
        site = iv.Site("mlp_output", layer=layer, token=tokens, stack=name)
        module = net.get_submodule(f"model.{name}.layers.{layer}.fc2")
        return Setup(net, zoo.tokenizer(special=True), site, module, tokens)
    net, tokenizer = zoo.build("bert"), zoo.tokenizer(special=True, mask_token="[MASK]")
    if name == "masked":
        net.config.vocab_size = len(tokenizer)
        net = transformers.AutoModelForMaskedLM.from_config(net.config).eval()
    site = iv.Site("block_output", layer=1, token=slice(0, 3))
    return Setup(net, tokenizer, site, zoo.place(net, "block_output", 1)[0], site.token)
