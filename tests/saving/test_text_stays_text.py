"""A user's names are never a formula in a CSV file, or mathtext in a plot."""

import csv

from matplotlib import pyplot
from matplotlib.text import Text

import intervene as iv
from tests.support import helpers, zoo

NAME = "=gain_$ % cost_$"


class Named(iv.Metric):
    name = NAME

    def __call__(self, output, batch):
        return output[:, 0]


def test_a_metric_and_a_variable_with_awkward_names(tmp_path):
    model, site = helpers.wrap("gpt2"), iv.Site("block_output", layer=0, token=-1)
    examples = [iv.Example("the cat sat", {NAME: "a dog ran"}, 5, base_label=6)] * 2
    options = {"metric": Named(), "epochs": 1, "progress": False}
    alignment = iv.Alignment({site: iv.Rotation(zoo.WIDTH, {NAME: 1}, seed=0)})
    fit = iv.train_das(model, alignment, examples, **options)
    sweep = iv.sweep_das(model, examples, examples, **options)
    grid = iv.patch_tokens(model, examples, metric=Named(), progress=False)

    figures = [iv.plot_training({NAME: fit}), sweep.plot(), sweep.plot_methods(), grid.plot()]
    for figure in figures:
        named = [text for text in figure.findobj(Text) if "$ % cost" in text.get_text()]
        pyplot.close(figure)
        assert named
        assert not any(text.get_parse_math() for text in named)
    for result in (sweep, grid):
        result.to_csv(file := tmp_path / "rows.csv")
        cells = [cell for row in csv.reader(file.read_text().splitlines()) for cell in row]
        assert not any(cell.startswith("=") for cell in cells)
    sweep.to_csv(file)
    assert f"'{NAME}" in file.read_text().splitlines()[0]
