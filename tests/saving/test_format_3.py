"""Each kind of save in format 3 opens whole. The fixtures must never be regenerated."""

import shutil

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.cli import main
from intervene.execution.generation.writer import Writer
from tests.support import format_3
from tests.support.commands import no_pictures, read_rows  # noqa: F401
from tests.support.families import VERSION
from tests.support.format_3 import EXAMPLES, FIXTURES, FOLDER

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
same_config = pytest.mark.skipif(
    VERSION < (5,), reason="a folder belongs to one config of its model"
)


def saves_in(folder):
    files = [*folder.rglob("intervene.json"), *folder.rglob("audit*.json")]
    return {file.relative_to(folder): file.read_bytes() for file in files}


def test_alignments_edits_and_circuits():
    made = format_3.saves()
    (site, loaded), *_ = iv.Alignment.from_pretrained(FOLDER / "alignment").items()
    values = torch.randn(5, loaded.width)
    assert (site, loaded.site) == (*made["alignment"].sites, site)
    assert_close(loaded["X"].encode(values), made["alignment"][site]["X"].encode(values))

    swap = iv.Edit.from_pretrained(FOLDER / "edit")
    assert swap.source == iv.SourceOf("X")
    assert_close(swap.subspace.basis.matrix, made["edit"].subspace.basis.matrix)

    knockout, later = iv.Intervention.from_pretrained(FOLDER / "intervention").edits
    assert (list(knockout.keys), later.site.token) == ([1, 2], iv.New(after="="))
    assert later.value.tolist() == list(range(16))

    circuit = iv.Circuit.from_pretrained(FOLDER / "circuit")
    assert (circuit.ablation, circuit.gradient) == ("mean", "relp")
    assert circuit.scores == pytest.approx(made["circuit"].scores, abs=1e-5)
    assert circuit.agreement.sums.keys() == made["circuit"].agreement.sums.keys()


@same_config
def test_a_search(tmp_path):
    out = shutil.copytree(FOLDER / "search", tmp_path / "out")
    found = format_3.search(format_3.saved_model(), out)
    assert saves_in(out) == saves_in(FOLDER / "search")  # nothing was trained again
    audit = iv.Audit.from_json(FOLDER / "audit.json")
    assert audit.rows == found.audits["plain"].rows
    saved = read_rows(FOLDER / "search" / "results.csv")
    assert [row["value"] for row in found.rows] == pytest.approx([float(x["value"]) for x in saved])


@same_config
@pytest.mark.usefixtures("no_pictures")
def test_a_commands_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1" / "run", tmp_path / "run"))
    shutil.rmtree("out")
    out = shutil.copytree(FOLDER / "run", tmp_path / "run" / "out")
    assert main(format_3.COMMAND) == 0
    assert saves_in(out / "sweep") == saves_in(FOLDER / "run" / "sweep")
    assert read_rows(out / "results.csv") == read_rows(FOLDER / "run" / "results.csv")


@same_config
def test_a_judges_texts(tmp_path, monkeypatch):
    monkeypatch.setattr(Writer, "write", lambda *_: pytest.fail("It wrote again."))
    file = shutil.copy(FOLDER / "texts.jsonl", tmp_path)
    texts = format_3.judged(format_3.saved_model(), file).texts
    assert len(texts) == len(EXAMPLES[:3])
    assert all(text in (FOLDER / "texts.jsonl").read_text() for text in texts)
