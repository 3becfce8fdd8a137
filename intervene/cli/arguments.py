"""The commands and their flags."""

import argparse
import json
import math
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from intervene import __version__

_RANGE = re.compile(r"(-?\d+)(?:(?:-|\.\.)(-?\d+))?", re.ASCII)
_LONGEST_RANGE = 10_000
_LIST_FLAGS = (
    "--components",
    "--layers",
    "--heads",
    "--tokens",
    "--ranks",
    "--seeds",
    "--metric",
    "--methods",
    "--by",
    "--strengths",
    "--look-for",
)
_NAMED_POSITIONS = {"first": 0, "last": -1}
_LIST_HELP = "Lists look like 1,4 or 6-10 or -3..-1."
_COMPONENT_HELP = "as `intervene sites` lists them (default: block_output)"
_METRICS = (
    "accuracy, probability, logit_difference, probability_difference, log_odds, kl, cross_entropy "
    "and exact_match"
)
_FILE_HELP = "a CSV, TSV, JSON, Excel or Parquet file with the columns base, source and label"
_ABOUT = {
    "das": "Distributed Alignment Search (DAS) learns a few directions of an activation, so that "
    "swapping them from each row's source prompt into its base prompt gives the row's label. The "
    "share of rows for which it does is the interchange intervention accuracy (IIA). A cell is one "
    "choice of layer, token, rank and seed. The command screens every layer, token and main "
    "component, and trains a few cells. With --layers or --methods, it sweeps: it trains them all.",
    "patch": "Activation patching copies one whole activation from each row's source prompt into "
    "its base prompt, and measures how far the answer moves towards the row's label.",
    "steer": "The vector is the mean difference between the activations on the positive prompts "
    "and on the negative ones. It is added to held-out negative prompts at several layers and "
    "strengths, beside a random direction. The best of those that do little damage is "
    "tested and saved.",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help.\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the arguments. The result's `typed` attribute holds the whole command line."""
    words: list[str] = []
    for word in argv:  # argparse would take the -3,-2 of `--tokens -3,-2` for a flag
        if words and words[-1] in (*_LIST_FLAGS, "--choices") and re.match(r"-\d", word):
            word = f"{words.pop()}={word}"
        words.append(word)
    top = parser()
    args = top.parse_args(words)
    flags = [word.partition("=")[0] for word in words]
    for flag in _LIST_FLAGS:
        if flags.count(flag) > 1:
            top.error(f"give {flag} once, with commas between its values")
    args.has_layers = "--layers" in flags
    args.typed = shlex.join(["intervene", *argv])
    return args


def parser() -> argparse.ArgumentParser:
    """The parser of all commands."""
    top = _Parser(prog="intervene", description="Interventions and DAS on Hugging Face models.")
    top.add_argument("--version", action="version", version=f"intervene {__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        sentence = f"{text[0].upper()}{text[1:]}. {_ABOUT.get(name, '')}"
        subparser = commands.add_parser(name, help=text, description=sentence)
        subparser.add_argument("--traceback", action="store_true", help="show an error's traceback")
        return subparser

    _add_model_flags(command("sites", "list a model's components, without loading its weights"))
    _add_das_flags(
        command("das", "find where a variable is, audit the finding, and write a report")
    )
    _add_patch_flags(command("patch", "patch each layer's tokens or heads, and write a heatmap"))
    _add_steer_flags(command("steer", "make a steering vector from contrasting prompts"))
    add = command("show", "describe a save or a run").add_argument
    add("folder", metavar="DIR", help="a save, the folder of a run, or an id on the Hub")
    add("--revision", help="a branch, tag or commit on the Hub")
    return top


def _add_das_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("examples").add_argument
    add("--train", type=Path, required=True, metavar="FILE", help=_FILE_HELP)
    add("--test", type=Path, metavar="FILE", help="default: 20%% of --train, with no shared prompt")
    add(
        "--validation",
        type=Path,
        metavar="FILE",
        help="examples that choose the best epoch and site (default: 15%% of the training rows)",
    )
    _add_column_flags(add)
    add = command.add_argument_group("where to intervene", _LIST_HELP).add_argument
    add(
        "--components",
        type=_names,
        help="as `intervene sites` lists them (default: the main ones; in a sweep, block_output)",
    )
    _add_site_flags(
        add,
        default_layers="search them",
        default_tokens="all; in a sweep, the last, or the first for an encoder that classifies, "
        "or the mask",
    )
    add(
        "--ranks",
        type=_counts,
        help="how many directions to swap (default: the fewest that do; in a sweep, 1)",
    )
    add("--seeds", type=_numbers, default=[0], help="random seeds to try (default: 0)")
    add = command.add_argument_group("what to compare", "Part names with commas.").add_argument
    add(
        "--methods",
        type=_names,
        help="any of das, gradient, gradient_das, full, mean, probe, pca and random (default: das)",
    )
    add(
        "--metric",
        type=_names,
        help=f"any of {_METRICS}; the first chooses the best cell (default: accuracy)",
    )
    add = command.add_argument_group("training").add_argument
    add("--epochs", type=_count, default=10, metavar="N", help="epochs to train (default: 10)")
    add("--batch-size", type=_count, default=20, metavar="N", help="rows per batch (default: 20)")
    add("--lr", type=_positive, default=1e-2, help="Adam's learning rate (default: 0.01)")
    add(
        "--isolation",
        type=float,
        metavar="SHARE",
        help="the share of the loss that goes to rows whose label the swap does not change",
    )
    add(
        "--natural",
        nargs="?",
        const=True,
        type=_positive,
        metavar="WEIGHT",
        help="keep swapped activations among natural ones; a weight may follow (default: 0.005)",
    )
    add("--no-refit", action="store_true", help="skip the audit's controls that train again")
    _add_run_flags(command)


def _add_patch_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("examples").add_argument
    add("--pairs", type=Path, required=True, metavar="FILE", help=_FILE_HELP)
    _add_column_flags(add)
    add = command.add_argument_group("where to intervene", _LIST_HELP).add_argument
    add("--component", default="block_output", help=_COMPONENT_HELP)
    _add_site_flags(add, default_layers="all", default_tokens="all")
    add(
        "--heads",
        type=_heads,
        help="all, or head numbers: patch each head at all of --tokens together, not each token "
        "(the component is then head_output by default)",
    )
    measuring = command.add_argument_group("what to measure")
    measuring.add_argument(
        "--method",
        choices=("exact", "attribution"),
        default="exact",
        help="run every patch, or estimate all of them from one gradient (default: exact)",
    )
    measuring.add_argument(
        "--gradient",
        choices=("relp", "plain"),
        help="for attribution: corrected to suit a large change, or the true one (default: relp)",
    )
    measuring.add_argument(
        "--metric",
        type=_names,
        help=f"any of {_METRICS}, with commas between (default: logit_difference given base "
        "labels, else probability)",
    )
    add("--batch-size", type=_count, default=20, metavar="N", help="rows per batch (default: 20)")
    _add_run_flags(command)


def _add_steer_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("examples").add_argument
    add(
        "--pairs",
        type=Path,
        required=True,
        metavar="FILE",
        help="a table of prompts that bring out a behaviour, beside like ones that do not",
    )
    for kind in ("positive", "negative"):
        add(f"--{kind}-column", default=kind, metavar="NAME", help=f"default: {kind}")
    add(
        "--neutral",
        type=Path,
        metavar="FILE",
        help="a table whose column text measures the damage (default: eight plain sentences)",
    )
    _add_file_flags(add)
    add("--chat", action="store_true", help="give each prompt as a user's turn in a conversation")
    add(
        "--chat-options",
        type=_json_object,
        metavar="JSON",
        help="""for the chat template, as in '{"enable_thinking": false}'""",
    )
    add = command.add_argument_group("where to intervene", _LIST_HELP).add_argument
    add("--layers", type=_layers, help="all, or numbers from 0 (default: five in the middle half)")
    add(
        "--strengths",
        type=_strengths,
        default=[0.5, 1.0, 2.0],
        help="what the vector is multiplied by (default: 0.5,1,2)",
    )
    add = command.add_argument_group("what to measure").add_argument
    add(
        "--look-for",
        type=_names,
        metavar="WORDS",
        help="the effect is the share of texts that contain any of these whole words, in any case "
        "(default: how likely the model becomes to write what it writes after the positive prompt)",
    )
    add(
        "--max-damage",
        type=_positive,
        default=0.5,
        metavar="NATS",
        help="the most KL divergence for each token of neutral text (default: 0.5)",
    )
    add("--max-new-tokens", type=_count, default=32, metavar="N", help="in a text (default: 32)")
    add("--seed", type=_seed, default=0, help="for the split and the random direction (default: 0)")
    add("--batch-size", type=_count, default=20, metavar="N", help="rows per batch (default: 20)")
    _add_run_flags(command)


def _add_file_flags(add: Callable[..., object]) -> None:
    add(
        "--encoding",
        metavar="NAME",
        help="of text files, as in shift-jis (default: UTF-8, UTF-16 or else Windows-1252)",
    )
    add("--sheet", metavar="NAME", help="the sheet to read, if a workbook has several")


def _add_column_flags(add: Callable[..., object]) -> None:
    add("--base-column", metavar="NAME", help="the column of base prompts (default: base)")
    add(
        "--source-column",
        action="append",
        metavar="[VARIABLE=]NAME",
        help="the column of source prompts (default: source); repeat it for several variables",
    )
    add("--label-column", metavar="NAME", help="the column of answers after the swap")
    add("--base-label-column", metavar="NAME", help="the column of answers with no swap")
    add(
        "--choices",
        metavar="A,B",
        help="the answers that accuracy chooses among, as in is,are "
        "(default: the whole vocabulary)",
    )
    add("--choices-column", metavar="NAME", help="the column of each row's choices")
    add(
        "--answer-space",
        choices=("auto", "yes", "no"),
        default="auto",
        help="put a space before answers that have none (default: if the model prefers it)",
    )
    add(
        "--labels-are-ids",
        action="store_true",
        default=None,  # equal to the value read from a run.json that lacks this setting
        help="read each label as a token id, or a list of them, not as text",
    )
    add(
        "--label-lists",
        choices=("alternatives", "sequence", "text"),
        help="what a list in a label's cell is: right answers, one answer's token ids, or text",
    )
    add(
        "--prompts-are-ids",
        action="store_true",
        default=None,
        help="read each prompt as a list of token ids, such as [464, 8251]",
    )
    add(
        "--occurrence",
        metavar="WHICH",
        help="where a span's text occurs several times: first, last, or a number from 1",
    )
    _add_file_flags(add)
    add(
        "--by",
        type=_names,
        metavar="COLUMNS",
        help="also give the results for each value of these columns",
    )


def _add_site_flags(add: Callable[..., object], default_layers: str, default_tokens: str) -> None:
    add("--layers", type=_layers, help=f"all, or numbers from 0 (default: {default_layers})")
    add(
        "--tokens",
        type=_tokens,
        help="last, first, all, positions, spans, or a span's end as in NAME:last and NAME:first "
        f"(default: {default_tokens})",
    )
    add(
        "--across",
        choices=("each", "mean", "concat"),
        default="each",
        help="how to treat a span of several tokens (default: each)",
    )
    add(
        "--stack",
        choices=("encoder", "decoder"),
        help="which half of an encoder-decoder (default: encoder)",
    )


def _add_model_flags(command: argparse.ArgumentParser) -> Callable[..., object]:
    add = command.add_argument_group("model").add_argument
    add(
        "model",
        metavar="MODEL",
        help="an id on the Hugging Face Hub, or the folder of a model or a peft adapter",
    )
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")
    return add


def _add_run_flags(command: argparse.ArgumentParser) -> None:
    add = _add_model_flags(command)
    add("--device", help="cpu, cuda:1, or auto for several devices (default: a GPU if any)")
    add(
        "--placement",
        choices=("tensor", "fsdp", "offload"),
        help="for a model too large for one device: shard it among the processes of torchrun, by "
        "tensor parallelism or by FSDP2, or offload it to main memory and the disk",
    )
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16", "auto"),
        help="auto keeps the checkpoint's dtype (default: float32 on a CPU, else auto)",
    )
    add(
        "--image-options",
        type=_json_object,
        metavar="JSON",
        help="""for the processor of images, as in '{"do_image_splitting": false}'""",
    )
    add = command.add_argument_group("output").add_argument
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for the results; repeat the command to resume",
    )
    add("--quiet", action="store_true", help="hide the progress bars")


def _list(text: str, entry: Callable[[str], Sequence[Any]]) -> list[Any]:
    """The distinct values of a list with commas. `entry` gives the values of one part."""
    # A comma between brackets belongs to a region, as in image[0:2, 4:].
    parts = [part.strip() for part in re.split(r",(?![-\d:\s]*\])", text)]
    if not all(parts):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty entry")
    return list(dict.fromkeys(value for part in parts for value in entry(part)))


def _range(text: str) -> range:
    match = _RANGE.fullmatch(text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, or a range such as 6-10")
    first, last = int(match[1]), int(match[2] or match[1])
    if first < 0 <= last or not 0 <= last - first < _LONGEST_RANGE:
        raise argparse.ArgumentTypeError(
            f"the range {text!r} must rise, by under {_LONGEST_RANGE:,}, with both ends of one sign"
        )
    return range(first, last + 1)


def _names(text: str) -> list[str]:
    return _list(text, lambda part: [part])


def _numbers(text: str) -> list[int]:
    return _list(text, _range)


def _counts(text: str) -> list[int]:
    return [_count(str(number)) for number in _numbers(text)]


def _layers(text: str) -> list[int] | None:
    return None if text == "all" else _numbers(text)


def _heads(text: str) -> list[int] | str:
    return text if text == "all" else _numbers(text)


def _tokens(text: str) -> list[int | str]:
    def entry(part: str) -> Sequence[int | str]:
        return _range(part) if re.match(r"-?\d", part) else [_NAMED_POSITIONS.get(part, part)]

    return _list(text, entry)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _seed(text: str) -> int:
    return 0 if text == "0" else _count(text)


def _strengths(text: str) -> list[float]:
    def entry(part: str) -> list[float]:
        return [-_positive(part[1:]) if part.startswith("-") else _positive(part)]

    return _list(text, entry)


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object") from None


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
