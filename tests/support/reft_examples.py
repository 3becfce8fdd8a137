"""A small task for `iv.train`."""

import intervene as iv
from tests.support import zoo

ANSWERS = [" red dog", " mat", " a big tree", " blue bird", " house"]
PROMPTS = [*zoo.TEXTS, *zoo.OTHERS[:2]]
EXAMPLES = [iv.Example(prompt, {}, answer) for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)]
OPTIONS = {"epochs": 3, "batch_size": 5, "lr": 0.01, "progress": False}
