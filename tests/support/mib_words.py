"""Word lists in the form of MIB's IOI task."""

import hashlib
import json
from dataclasses import replace

from recipes.mib import task

WORDS = {
    "names": ["cat", "dog", "bird", "cats", "red", "blue", "big", "small", "tree", "playing"],
    "objects": ["mat"],
    "places": ["house", "tree"],
    "templates": [
        "{name_A} and {name_B} sat on the {place} . {name_C} ran over a {object}",
        "{name_A} and {name_B} sat on the {place} . {name_C} ran over an {object}",
        "the {name_A} and {name_B} play . {name_C} flew over",
    ],
}


def write_words(folder):
    """Write the four files, and give the `Files` that describes them."""
    sums = {}
    for name, words in WORDS.items():
        (folder / f"{name}.json").write_bytes(content := json.dumps(words).encode())
        sums[f"{name}.json"] = hashlib.sha256(content).hexdigest()
    return replace(task.FILES, sha256=sums, url=folder.as_uri())
