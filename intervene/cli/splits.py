"""Training, validation and test examples from the files that were given."""

from collections.abc import Callable, Mapping

from intervene.cli.messages import counted
from intervene.data.examples import Example
from intervene.data.split import Splitter, validation_split
from intervene.errors import InputError
from intervene.example_files.reading import Pairs

Splits = dict[str, list[Example]]
_TEST = 0.2


def split_examples(files: Mapping[str, Pairs], note: Callable[[str], None]) -> Splits:
    """The examples of each split. A split with no file is held out from the training file."""
    splits = {flag: pairs.examples for flag, pairs in files.items()}
    name = files["train"].name
    if "test" not in splits:
        count = len(splits["train"])
        splitter = Splitter(splits["train"])
        halves = splitter.by_component(_TEST) or splitter.by_input(_TEST)
        if halves is None:
            raise InputError(
                f"The {counted(count, 'row')} of {name} cannot be split so that training and test "
                "share no prompt. Add rows with other prompts, or give --test."
            )
        splits["train"], splits["test"] = halves
        text = f"{len(splits['test'])} of the {count} rows of {name} are held out for the test."
        unused = count - len(splits["train"]) - len(splits["test"])
        if unused:
            text += f" {unused} more are not used, as each has a prompt on both sides."
        note(f"{text} No prompt is shared. split.csv has each row's part.")
    if "validation" not in splits:
        halves = validation_split(splits["train"])
        if halves is None:
            note("There are too few rows to validate on, so the training rows choose the cell.")
            return splits
        splits["train"], splits["validation"] = halves
        note(
            f"{len(splits['validation'])} rows of {name} choose the epoch and the best cell, and "
            f"{len(splits['train'])} are trained on."
        )
    return splits


def split_rows(files: Mapping[str, Pairs], splits: Splits) -> list[dict[str, str | None]]:
    """The rows of split.csv: which split each row of each file went to."""
    split_of = {id(example): name for name, examples in splits.items() for example in examples}
    return [
        {"row": example.origin, "part": split_of.get(id(example), "not used")}
        for pairs in files.values()
        for example in pairs.examples
    ]
