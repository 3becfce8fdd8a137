"""Images as users give them, against the processor's own output and hand-written hooks."""

import functools
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

import intervene as iv
from intervene import cli
from tests.support import vision_models, zoo
from tests.support.commands import read_rows, save_rows
from tests.support.families import VERSION
from tests.support.vision_models import picture

pytestmark = pytest.mark.skipif(VERSION < (5, 27), reason="the paths are those of new versions")
close = functools.partial(assert_close, atol=2e-4, rtol=1e-3, check_dtype=False)
QUIET = {"progress": False}
LAST = iv.Site("block_output", layer=2, token=-1)


@pytest.fixture
def model():
    return iv.IntervenableModel(vision_models.build("llava"), processor=vision_models.processor())


def turn(*parts):
    content = [
        {"type": "image", "image": x} if isinstance(x, Image.Image) else {"type": "text", "text": x}
        for x in parts
    ]
    return [{"role": "user", "content": content}]


def by_hand(model, text, *images):
    inputs = model.processor(text=text, images=list(images) or None, return_tensors="pt")
    block = model.net.model.language_model.layers[2]
    return zoo.activation(model.net, (block, "output"), inputs)[0]


def test_each_form_of_input_gives_what_the_processor_gives(model, tmp_path):
    first, second = picture(0), picture(1, (12, 20))
    second.save(tmp_path / "second.png")
    inputs = [
        (first, "a cat"),
        (tmp_path / "second.png", "the big dog"),
        second,
        turn("a", first, "and", second, "sat"),
        turn("a bird"),
    ]
    expected = [
        by_hand(model, "<image> a cat .", first),
        by_hand(model, "<image> the big dog .", second),
        by_hand(model, "<image> .", second),
        by_hand(model, "a <image> and <image> sat .", first, second),
        by_hand(model, "a bird ."),
    ]
    last = torch.stack([values[-1:] for values in expected])
    close(model(inputs, read={"x": LAST}).reads["x"], last)
    close(iv.collect(model, inputs, {"x": LAST}, **QUIET)["x"], last)
    for token, places in {"image1": [6, 7, 8, 9], "image0[0:, 1]": [2, 4], "word": [10]}.items():
        batch = iv.Batch(inputs[3], spans={"word": "sat"})
        close(
            model(batch, read={"x": replace(LAST, token=token)}).reads["x"][0], expected[3][places]
        )


@pytest.mark.parametrize(
    ("inputs", "token", "message"),
    [
        ((picture(0), "a"), "image[0:3, 0]", "not within the 2 x 2 grid"),
        (turn(picture(0), picture(1)), "image[0, 0]", "do not form one grid"),
        ((picture(0), "<image> a"), -1, "Leave it out"),
        (("a", picture(0)), -1, r"as \(image, text\)"),
        (turn("a cat"), "image", "No image was found"),
        (
            [{"role": "user", "content": [{"type": "image", "url": "none.png"}]}],
            -1,
            "no image file",
        ),
    ],
)
def test_refusals(model, inputs, token, message):
    with pytest.raises(iv.InterveneError, match=message):
        model(inputs, read={"x": replace(LAST, token=token)})


def test_the_processor_decides_what_lies_behind_transparent_pixels(model, monkeypatch):
    modes, call = [], type(model.processor).__call__

    def watched(self, images, **options):
        modes.append(images[0][0].mode)
        return call(self, images=images, **options)

    monkeypatch.setattr(type(model.processor), "__call__", watched)
    for converts in True, False:
        modes.clear()
        model.processor.image_processor.do_convert_rgb = converts
        model((Image.new("RGBA", (8, 8)), "a"))
        assert set(modes) == {"RGBA" if converts else "RGB"}


def test_an_image_needs_a_processor(model):
    with pytest.raises(iv.InputError, match="processor=processor"):
        iv.IntervenableModel(model.net, tokenizer=model.tokenizer)((picture(0), "a cat"))


def test_a_cache_keeps_the_towers_work_between_calls(model, unseen_hooks):
    examples = [iv.Example((picture(0), "a"), {"X": (picture(1), "a")}, "cat")]
    calls, cache, swap = [], iv.Cache(), iv.Swap(LAST, iv.SourceOf("X"))
    with model.net.model.vision_tower.register_forward_hook(lambda *_: calls.append(1)):
        iv.evaluate(model, swap, examples, cache=cache, **QUIET)
        first_calls = len(calls)
        iv.patch_tokens(model, examples, cache=cache, **QUIET)
    assert len(calls) == first_calls > 0


def test_a_folder_is_not_resumed_with_other_pictures(model, tmp_path):
    def train(seed):
        examples = [iv.Example((picture(seed), "a"), {"X": (picture(9), "a")}, "cat")]
        alignment = iv.Alignment({LAST: iv.Rotation(16, {"X": 2}, seed=0)})
        return iv.train_das(model, alignment, examples, epochs=1, out=tmp_path, **QUIET)

    assert train(0).losses == train(0).losses
    with pytest.raises(iv.StorageError):
        train(1)


def test_a_vision_transformer_is_drawn_over_its_image():
    torch.manual_seed(0)
    config = transformers.ViTConfig(**vision_models.TOWER | {"image_size": 28, "num_labels": 3})
    net = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 28, "width": 28})
    model = iv.IntervenableModel(net, processor=processor)
    grid = iv.patch_tokens(model, [iv.Example(picture(0), {"X": picture(1)}, 1)], **QUIET)
    base, source = (processor(picture(seed), return_tensors="pt") for seed in (0, 1))
    theirs = zoo.activation(net, (net.vit.layers[0], "output"), source)
    is_patch = (torch.arange(197) == 1 + 14 * 2 + 5)[:, None]
    with zoo.hooked(net.vit.layers[0], "output", lambda h: torch.where(is_patch, theirs, h)):
        change = net(**base).logits.softmax(1)[0, 1].item() - grid.base
    figure = grid.plot()
    close(float(figure.axes[0].images[-1].get_array()[2, 5]), change, atol=1e-6)
    assert max(figure.get_size_inches()) < 12


@pytest.fixture
def files(model, tmp_path):
    model.net.save_pretrained(tmp_path / "model")
    model.processor.save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    for seed in range(40):
        picture(seed).save(tmp_path / "data" / f"{seed}.png")
    rows = [
        {"base": "a cat", "base_image": f"{n}.png", "source_image": f"{n + 20}.png"}
        | {"label": ["dog", "bird"][n % 2], "base_label": ["bird", "dog"][n % 2]}
        for n in range(20)
    ]
    return str(tmp_path / "model"), str(save_rows(tmp_path / "data" / "pairs.csv", rows))


def test_the_commands_read_columns_of_images(model, files, tmp_path, capsys):
    folder, table = files
    patch = [
        "patch",
        folder,
        "--pairs",
        table,
        "--tokens",
        "image,image[0:1, 1]",
        "--out",
        str(tmp_path / "p"),
    ]
    assert cli.main([*patch, "--quiet"]) == 0
    examples = iv.read_examples(table, model=model)
    assert examples[1].sources == {"X": (tmp_path / "data" / "21.png", "a cat")}
    grid = iv.patch_tokens(model, examples, tokens=["image", "image[0:1, 1]"], **QUIET)
    values = [float(row["value"]) for row in read_rows(tmp_path / "p" / "results.csv")]
    close(torch.tensor(values), grid.values.flatten())

    das = ["das", folder, "--train", table, "--epochs", "1", "--no-refit", "--quiet"]
    assert cli.main([*das, "--out", str(tmp_path / "d")]) == 0

    picture(99).save(tmp_path / "data" / "3.png")
    assert cli.main(patch) != 0
    assert "holds another run" in capsys.readouterr().err
    (tmp_path / "data" / "3.png").unlink()
    assert cli.main(patch) != 0
    assert "3.png, which is not a file" in capsys.readouterr().err


def test_steering_from_columns_of_images(model, files, tmp_path):
    rows = [
        {"positive": "a", "negative": "a", "positive_image": f"{n}.png"}
        | {"negative_image": f"{n + 20}.png"}
        for n in range(10)
    ]
    table, out = save_rows(tmp_path / "data" / "steer.csv", rows), tmp_path / "out"
    flags = ["--look-for", "cat", "--max-new-tokens", "2", "--layers", "1", "--strengths", "1"]
    assert cli.main(["steer", files[0], "--pairs", str(table), *flags, "--out", str(out)]) == 0
    assert iv.Intervention.from_pretrained(out / "best").edits[0].vector.any()
