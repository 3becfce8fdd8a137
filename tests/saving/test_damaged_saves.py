"""A save that claims more than it holds is refused before anything of that size is built."""

import errno
import json
import os

import pytest
import torch

import intervene as iv
from intervene.interventions.bases import Whole
from intervene.saving import archive
from intervene.saving.csv_writer import write_csv

SITE, HUGE = iv.Site.module("0"), 10**12
BASES = {
    "rotation": lambda: iv.Rotation(8, {"X": 2}, seed=0),
    "boundless": lambda: iv.Boundless(8, {"X": 2}, seed=0),
    "invertible": lambda: iv.Invertible(8, {"X": 2}, layers=2, hidden=3, seed=0),
    "nested": lambda: iv.Nested(iv.Rotation(8, {"X": 4}, seed=0), {"Y": 2}, seed=0),
    "neurons": lambda: iv.Neurons(8, {"X": [1]}),
    "mask": lambda: iv.Mask(Whole(8, ["X"]), "X", group=2),
    "whole": lambda: Whole(8, ["X"]),
}


def rewrite(folder, manifest):
    checked = manifest | {"checksum": archive._checksum(manifest)}
    (folder / archive.MANIFEST).write_text(json.dumps(checked))


def with_one_huge_number(data):
    """Copies of JSON data, each with another of its whole numbers made huge."""
    if type(data) is int:
        yield HUGE
    elif isinstance(data, dict):
        for key, value in data.items():
            yield from (data | {key: x} for x in with_one_huge_number(value))
    elif isinstance(data, list):
        for at, value in enumerate(data):
            yield from ([*data[:at], x, *data[at + 1 :]] for x in with_one_huge_number(value))


@pytest.mark.parametrize("kind", BASES)
def test_no_size_in_a_manifest_is_taken_on_trust(tmp_path, kind):
    iv.Alignment({SITE: BASES[kind]()}).save_pretrained(tmp_path)
    manifest, x = archive.read_manifest(tmp_path), torch.ones(1, 8)
    claims = list(with_one_huge_number(manifest["content"]))
    assert claims
    for content in claims:
        rewrite(tmp_path, manifest | {"content": content})
        with pytest.raises(iv.InterveneError) as caught:
            iv.Alignment.from_pretrained(tmp_path)[SITE].encode(x)
        assert not isinstance(caught.value.__cause__, RuntimeError)  # as a failed allocation is


def test_one_tensor_does_not_make_many_bases(tmp_path):
    iv.Alignment({SITE: BASES["rotation"]()}).save_pretrained(tmp_path)
    manifest = archive.read_manifest(tmp_path)
    manifest["content"]["bases"] *= 2
    rewrite(tmp_path, manifest)
    with pytest.raises(iv.StorageError, match="does not hold a valid alignment"):
        iv.Alignment.from_pretrained(tmp_path)


def test_an_empty_tensor_cannot_claim_a_width(tmp_path):
    archive.write(tmp_path, archive.Archive("alignment", {}, {"a": torch.zeros(HUGE, 0)}, None))
    # The oldest safetensors refuses an empty tensor itself.
    with pytest.raises(iv.StorageError, match="a has the shape|buffer length"):
        iv.Alignment.from_pretrained(tmp_path)


def test_a_deep_or_huge_manifest(tmp_path):
    (file := tmp_path / archive.MANIFEST).write_text("[" * 100_000 + "]" * 100_000)
    with pytest.raises(iv.StorageError, match="is not JSON"):
        iv.Alignment.from_pretrained(tmp_path)
    os.truncate(file, 100_000_001)
    with pytest.raises(iv.StorageError, match="over the limit of 100 MB"):
        iv.Alignment.from_pretrained(tmp_path)


def test_a_full_disk_names_the_file_and_keeps_the_earlier_one(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_csv(file := tmp_path / "rows.csv", [{"a": 1}])
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space left .*rows.csv"):
        write_csv(file, [{"a": 2}])
    assert ([*tmp_path.iterdir()], file.read_text()) == ([file], "a\n1\n")
