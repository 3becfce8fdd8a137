"""The commands on masked models, encoder-decoders and adapters, and their results by group."""

import json

import peft
import pytest
import torch
import transformers

import intervene as iv
from intervene.cli import main
from tests.support import helpers, zoo
from tests.support.commands import (
    das,
    no_pictures,  # noqa: F401
    read_rows,
    rows,
    save_model,
    save_rows,
)


def patch(model, pairs, out, *more):
    words = ["patch", model, "--pairs", pairs, "--out", out, "--device", "cpu", "--quiet", *more]
    assert main([*map(str, words), "--metric", "probability", "--traceback"]) == 0
    return read_rows(out / "results.csv")


def by_hand(net, tokenizer, found, block, position, logits_of):
    """The mean probability of the label, with one token of `block` taken from the source."""
    total, seen = 0.0, []
    found = [row for row in found if row["label"] != row["base_label"]]

    def hook(module, inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        seen.append(hidden[:, position].clone())
        hidden[:, position] = seen[0]

    with torch.no_grad(), block.register_forward_hook(hook):
        for row in found:
            seen.clear()
            for text in (row["source"], row["base"]):
                logits = logits_of(net, torch.tensor([tokenizer(text)["input_ids"]]))
            total += logits.softmax(-1)[zoo.WORDS.index(row["label"].strip())].item()
    return total / len(found)


def save(net, tokenizer, folder):
    net.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_a_masked_model_is_patched_and_trained_at_its_mask(tmp_path, capsys):
    tokenizer = zoo.tokenizer(special=True, mask_token="[MASK]")
    net = transformers.BertForMaskedLM(zoo.build("bert", vocab_size=len(tokenizer)).config).eval()
    model = save(net, tokenizer, tmp_path / "model")
    found = [row | {key: f"{row[key]} [MASK] sat" for key in ("base", "source")} for row in rows()]
    pairs = save_rows(tmp_path / "a.csv", found)

    (cell,) = patch(model, pairs, tmp_path / "patch", "--layers", 0, "--tokens", "mask")
    block = net.bert.encoder.layer[0]
    expected = by_hand(net, tokenizer, found, block, 5, lambda net, ids: net(ids).logits[0, 5])
    assert float(cell["value"]) == pytest.approx(expected, rel=1e-4)

    assert main(das(model, pairs, tmp_path / "das", "--layers", 0, "--traceback")) == 0
    (cell,) = read_rows(tmp_path / "das" / "results.csv")
    assert (cell["token"], cell["token_text"]) == ("mask", '"[MASK]"')
    assert ">cat</bdi>" in (tmp_path / "das" / "report.html").read_text("utf-8")

    assert main(das(model, save_rows(tmp_path / "b.csv", rows()), tmp_path / "none")) == 1
    assert "has no [MASK]" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("stack", "position"), [("encoder", 1), ("decoder", 0)])
@pytest.mark.usefixtures("no_pictures")
def test_each_half_of_an_encoder_decoder(tmp_path, capsys, stack, position):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=len(zoo.WORDS), decoder_start_token_id=1, **sizes)
    net, tokenizer = transformers.T5ForConditionalGeneration(config).eval(), zoo.tokenizer()
    model, pairs = save(net, tokenizer, tmp_path / "model"), save_rows(tmp_path / "a.csv", rows())

    def logits_of(net, ids):
        return net(ids, decoder_input_ids=torch.tensor([[1]])).logits[0, 0]

    cells = patch(model, pairs, tmp_path / "patch", "--layers", 0, "--stack", stack)
    assert len(cells) == {"encoder": 4, "decoder": 1}[stack]
    expected = by_hand(net, tokenizer, rows(), getattr(net, stack).block[0], position, logits_of)
    assert float(cells[position]["value"]) == pytest.approx(expected, rel=1e-4)

    flags = ["--stack", "decoder"] if stack == "decoder" else []
    assert main(das(model, pairs, tmp_path / "das", "--layers", 0, "--traceback", *flags)) == 0
    assert iv.Alignment.from_pretrained(tmp_path / "das" / "best").sites[0].stack == stack
    assert main(das(model, pairs, tmp_path / "no", "--stack", "decoder", "--tokens", "who")) == 1
    assert "is not in the decoder" in capsys.readouterr().err


def adapted(folder, net, **options):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **options)
    net = peft.get_peft_model(net, config).eval()
    net.save_pretrained(folder)
    return net


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_an_adapter_is_put_on_the_model_that_it_names(tmp_path, capsys):
    base, pairs = save_model(tmp_path / "base", "llama"), save_rows(tmp_path / "a.csv", rows())
    net = transformers.AutoModelForCausalLM.from_pretrained(base)
    net = adapted(folder := tmp_path / "adapter", net, target_modules=["v_proj"])

    flags = "--layers", 0, "--tokens", 1
    (cell,), (plain,) = (patch(x, pairs, x / "out", *flags) for x in (folder, base))
    block = net.base_model.model.model.layers[0]
    expected = by_hand(net, zoo.tokenizer(), rows(), block, 1, lambda f, x: f(x).logits[0, -1])
    assert float(cell["value"]) == pytest.approx(expected, rel=1e-4)
    assert float(plain["value"]) != pytest.approx(expected, rel=1e-2)
    assert main(das(folder, pairs, tmp_path / "das", "--layers", 0, "--traceback")) == 0
    assert main(["sites", str(folder)]) == 0

    file = folder / "adapter_config.json"
    record = json.loads(file.read_text())
    for change, message in [
        ({"target_modules": ["v_proj", "q_proj"]}, "does not fit"),
        ({"base_model_name_or_path": "./gone"}, "adapts, is not a model's folder"),
        ({"base_model_name_or_path": None}, "does not name its model"),
    ]:
        file.write_text(json.dumps(record | change))
        assert main(das(folder, pairs, tmp_path / "none")) == 1
        assert message in capsys.readouterr().err


def test_an_adapter_brings_its_classifier(tmp_path):
    base = save_model(tmp_path / "base", "llama")
    net = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    net = adapted(tmp_path / "adapter", net, target_modules=["v_proj"], task_type="SEQ_CLS")
    found = rows(labels=("2",))
    pairs = save_rows(tmp_path / "a.csv", found)
    (cell,) = patch(tmp_path / "adapter", pairs, tmp_path / "out", "--layers=-1", "--tokens=last")
    ids = torch.tensor(zoo.tokenizer()([row["source"] for row in found])["input_ids"])
    expected = net(input_ids=ids).logits.softmax(-1)[:, 2].mean().item()
    assert float(cell["value"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_results_by_a_column_are_those_of_its_rows_alone(tmp_path, capsys):
    model = save_model(tmp_path / "model")
    found = [row | {"Kind": ("<b>", "=1", "")[at % 3]} for at, row in enumerate(rows())]
    pairs, some = save_rows(tmp_path / "a.csv", found), save_rows(tmp_path / "b.csv", found[1::3])

    patch(model, pairs, tmp_path / "all", "--by", "kind")
    cells = [x for x in read_rows(tmp_path / "all" / "breakdown.csv") if x["group"] == "Kind = =1"]
    alone = [float(cell["value"]) for cell in patch(model, some, tmp_path / "some")]
    assert [float(cell["value"]) for cell in cells] == pytest.approx(alone, rel=1e-4)

    out, flags = tmp_path / "das", ["--test", pairs, "--layers", 0, "--metric", "probability"]
    for more in ([], ["--by", "kind"]):  # a finished run takes --by afterwards
        assert main(das(model, pairs, out, "--no-refit", "--traceback", *flags, *more)) == 0
    groups = {row["group"]: float(row["value"]) for row in read_rows(out / "breakdown.csv")}
    assert list(groups) == ["Kind = <b>", "Kind = =1", "Kind is empty"]
    best, wrapped = iv.Alignment.from_pretrained(out / "best"), helpers.wrap("gpt2")
    expected = iv.evaluate(wrapped, best, iv.read_examples(some), metric="probability").value
    assert groups["Kind = =1"] == pytest.approx(expected, rel=1e-4)
    for folder in (out, tmp_path / "all"):
        assert "Kind = &lt;b&gt;" in (folder / "report.html").read_text("utf-8")

    assert main(das(model, pairs, tmp_path / "none", "--by", "knid")) == 1
    assert "'knid' is not one" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_prompts_as_token_ids(tmp_path):
    model, encode = save_model(tmp_path / "model"), zoo.tokenizer().encode
    ids = [row | {key: encode(row[key]) for key in ("base", "source")} for row in rows()]
    found = []
    for name, table, flags in [("text", rows(), []), ("ids", ids, ["--prompts-are-ids"])]:
        pairs, out = save_rows(tmp_path / f"{name}.csv", table), tmp_path / name
        flags += ["--test", pairs, "--validation", pairs, "--layers", 0, "--traceback"]
        if name == "text":  # this run is only the reference, so it needs no refits
            flags.append("--no-refit")
        assert main(das(model, pairs, out, *flags)) == 0
        found.append(iv.Alignment.from_pretrained(out / "best").state_dict())
    torch.testing.assert_close(*found)
