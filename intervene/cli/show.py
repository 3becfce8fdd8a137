"""`intervene show`: describe a save, or the folder of a run."""

import argparse

from intervene.analysis.audit.report import Audit
from intervene.analysis.circuits.circuit import Circuit
from intervene.cli.run_folder import BEST, RECORD, REPORT, flag_value, read_record
from intervene.errors import StorageError
from intervene.interventions.alignment import Alignment
from intervene.interventions.edit import Edit
from intervene.interventions.intervention import Intervention
from intervene.saving import archive, hub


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
        if not ((folder := folder / BEST) / archive.MANIFEST).exists():
            return
        print()
    if any(folder.glob("intkey_*.bin")):
        raise StorageError(f"{folder} is a pyvene save. Read it with iv.Alignment.from_pyvene.")

    manifest = archive.read_manifest(folder)
    if manifest["kind"] == "circuit":
        circuit = Circuit.from_pretrained(folder)
        made_for, lines = circuit._made_for, repr(circuit).splitlines()
    elif manifest["kind"] == "intervention":
        intervention = Intervention.from_pretrained(folder)
        made_for, lines = intervention._made_for, [edit._summary for edit in intervention.edits]
    elif manifest["kind"] == "edit":
        edit = Edit.from_pretrained(folder)
        made_for, lines = edit._made_for, [edit._summary]
    else:
        alignment = Alignment.from_pretrained(folder)
        made_for = alignment._made_for
        lines = [f"{basis!r} at {site}" for site, basis in alignment.items()]
        lines.append(f"Variables: {', '.join(map(repr, alignment.variables))}")
    lines.append(f"Made for {made_for or 'no model in particular'}")
    kind = archive.with_article(manifest["kind"]).capitalize()
    print(f"{kind}, in format version {manifest['format_version']}")
    print(*(f"  {line}" for line in lines), sep="\n")
    if (folder / hub.AUDIT).exists():
        print(f"\n{Audit.from_json(folder / hub.AUDIT)}")
