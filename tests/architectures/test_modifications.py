"""Which hooks count as additions to a model."""

import intervene as iv
from intervene.architectures.modifications import modifications
from tests.support import helpers


def test_the_hooks_of_a_pass_do_not_count_and_those_of_a_block_do():
    model, seen = helpers.wrap("gpt2"), []

    def look(features):
        seen.append(list(modifications(model.net)))
        return features

    edit = iv.Apply(iv.Site("block_output", layer=0), look)
    model("a cat", edit, read={"weights": iv.Site("attention_weights", layer=1)})
    assert seen == [[]]
    with model.editing(edit):
        (modification,) = modifications(model.net)
    assert modification.description == "the model has a forward pre hook"
