"""`intervene show`: describe a save, or the folder of a run."""

import argparse
from pathlib import Path

from intervene.analysis.audit.report import Audit
from intervene.analysis.circuits.circuit import Circuit
from intervene.cli.run_folder import BEST, RECORD, REPORT, flag_value, read_record
from intervene.errors import StorageError
from intervene.interventions.alignment import Alignment
from intervene.interventions.edit import Edit
from intervene.interventions.intervention import Intervention
from intervene.saving import archive, hub
from intervene.saving.pretrained import Pretrained


def run(args: argparse.Namespace) -> None:
    """Print the save's sites, variables and model, and any audit that is saved beside it."""
    folder = hub.folder_of(args.folder, args.revision, None, with_audit=True).expanduser()
    if (folder / RECORD).exists():
        record = read_record(folder)
        state = f"see {folder / REPORT}" if (folder / REPORT).exists() else "unfinished"
        print(f"A run of intervene {record['command']} ({state})")
        for name, value in record["settings"].items():
            if value is not None:
                print(f"  {name}: {flag_value(value)}")
        folder = folder / BEST
        if not (folder / archive.MANIFEST).exists():
            return
        print()
    if any(folder.glob("intkey_*.bin")):
        raise StorageError(f"{folder} is a pyvene save. Read it with iv.Alignment.from_pyvene.")

    manifest = archive.read_manifest(folder)
    saved, lines = _loaded_with_description(folder, manifest["kind"])
    lines.append(f"Made for {saved._made_for or 'no model in particular'}")
    kind = archive.with_article(manifest["kind"]).capitalize()
    print(f"{kind}, in format version {manifest['format_version']}")
    for line in lines:
        print(f"  {line}")
    if (folder / hub.AUDIT).exists():
        print(f"\n{Audit.from_json(folder / hub.AUDIT)}")


def _loaded_with_description(folder: Path, kind: str) -> tuple[Pretrained, list[str]]:
    """The object that is saved in `folder`, and the lines that describe it."""
    if kind == "circuit":
        circuit = Circuit.from_pretrained(folder)
        return circuit, repr(circuit).splitlines()
    if kind == "intervention":
        intervention = Intervention.from_pretrained(folder)
        return intervention, [edit._summary for edit in intervention.edits]
    if kind == "edit":
        edit = Edit.from_pretrained(folder)
        return edit, [edit._summary]
    alignment = Alignment.from_pretrained(folder)
    lines = [f"{basis!r} at {site}" for site, basis in alignment.items()]
    lines.append(f"Variables: {', '.join(map(repr, alignment.variables))}")
    return alignment, lines
