"""An audit as a JSON file. The file calls every score `iia`, whatever its metric is."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.audit.controls import subject_of
from intervene.analysis.audit.controls.contributions import Contribution
from intervene.analysis.audit.evidence import Evidence
from intervene.analysis.audit.findings import Control, Findings
from intervene.analysis.audit.limits import Limits
from intervene.analysis.audit.scores import Scores
from intervene.errors import StorageError
from intervene.results.flags import Flag, Flags
from intervene.results.intervals import Clusters
from intervene.saving import archive

Record = dict[str, Any]


def write_audit(findings: Findings, path: str | os.PathLike[str]) -> None:
    """Save `findings`, with the scores of each example if it has them."""
    record: Record = {
        "format_version": archive.FORMAT_VERSION,
        "kind": "audit",
        "alignment": findings.alignment,
        "learned": _control_record(findings.learned),
        "controls": {name: _control_record(score) for name, score in findings.controls.items()},
        "flags": list(findings.flags),
        "divergence": findings.divergence,
        "angles": findings.angles,
        "leakage": findings.leakage,
        "skipped": findings.skipped,
        "metric": findings.metric,
    }
    if findings.excess is not None:
        record["excess"] = _comparison_record(findings.excess)
    if findings.selectivity is not None:
        record["selectivity"] = _comparison_record(findings.selectivity)
    flag_names = [getattr(flag, "name", "") for flag in findings.flags]
    if any(flag_names):
        record["flag_names"] = flag_names
        record["flag_variables"] = [getattr(flag, "variable", None) for flag in findings.flags]

    text = json.dumps(record, indent=2)
    if findings._evidence is not None:
        # The evidence comes last and on one line, so that people can read the rest.
        evidence = json.dumps(_as_json(findings._evidence), separators=(",", ":"))
        text = text.removesuffix("\n}") + f',\n  "evidence": {evidence}\n}}'
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    archive.replace_file(file, (text + "\n").encode())


def _control_record(control: Control) -> Record:
    """JSON has no infinity, so an open end of the interval is `null`."""
    return {
        "interval": [end if math.isfinite(end) else None for end in control.interval],
        "count": control.count,
        "details": control.details,
        "iia": control.value,
    }


def _comparison_record(comparison: Control) -> Record:
    """Here the value and either end may be plus infinity, so an infinity is written as text."""

    def number_or_text(number: float) -> float | str:
        return number if math.isfinite(number) else str(number)

    return _control_record(comparison) | {
        "interval": [number_or_text(end) for end in comparison.interval],
        "iia": number_or_text(comparison.value),
    }


def _as_json(value: Any) -> Any:
    """`Evidence`, or any part of it, as JSON data."""
    if isinstance(value, Tensor):
        return _shortest_numbers(value)
    if isinstance(value, np.ndarray):
        return value.astype(np.int64).tolist()
    if isinstance(value, Clusters):
        return _as_json(value.inputs)
    if isinstance(value, Scores):
        return _as_json({"values": value.values, "among": value.among, "details": value.details})
    if isinstance(value, Limits):
        return asdict(value)
    if isinstance(value, Evidence | Contribution):
        return {field.name: _as_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return value


def _shortest_numbers(values: Tensor) -> list[float]:
    """Each value with the fewest digits that give its float32 back exactly."""
    distinct, places = np.unique(values.float().numpy(), return_inverse=True)
    shortest = [int(value) if value in (0, 1) else float(str(value)) for value in distinct]
    return [shortest[place] for place in places.tolist()]


def read_audit(path: str | os.PathLike[str]) -> Findings:
    """Load what `write_audit` saved, in this format or an earlier one."""
    try:
        record = json.loads(Path(path).expanduser().read_bytes())
        version = record.pop("format_version")
        kind = record.pop("kind")
        if kind == "audit" and version <= archive.FORMAT_VERSION:
            return _read_findings(record)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StorageError(f"{path} does not hold an audit: {error!r}") from error
    if kind != "audit":
        raise StorageError(f"{path} holds a saved {kind}, not an audit.")
    raise StorageError(f"{path} has the newer format version {version}. Upgrade intervene-torch.")


def _read_findings(record: Record) -> Findings:
    evidence_record = record.pop("evidence", None)
    evidence = _read_evidence(evidence_record) if evidence_record else None
    metric = record.setdefault("metric", "accuracy")  # a file that names no metric is by accuracy
    task_metric = metric if evidence is None else evidence.task_metric

    for name in ("learned", "excess", "selectivity"):
        if name in record:
            record[name] = _read_control(record[name], metric)
    record["controls"] = {
        name: _read_control(control, task_metric if subject_of(name) == "task" else metric)
        for name, control in record["controls"].items()
    }

    texts = record["flags"]
    names = record.pop("flag_names", [""] * len(texts))
    variables = record.pop("flag_variables", [None] * len(texts))
    record["flags"] = Flags(
        Flag(text, name, variable)
        for text, name, variable in zip(texts, names, variables, strict=True)
    )
    return Findings(**record, _evidence=evidence)


def _read_control(record: Record, metric: str) -> Control:
    low, high = record["interval"]
    return Control(
        value=float(record["iia"]),
        interval=(
            -math.inf if low is None else float(low),
            math.inf if high is None else float(high),
        ),
        count=record["count"],
        metric=metric,
        details=record.get("details", {}),
    )


def _read_evidence(record: Record) -> Evidence:
    count = len(record["changes"])

    def array(values: Any, dtype: type[np.generic]) -> Any:
        if values is None:
            return None
        if np.shape(values) != (count,):
            raise ValueError(f"a list of scores does not have {count} entries")
        return np.array(values, dtype)

    def tensor(values: Any) -> Any:
        return None if values is None else torch.from_numpy(array(values, np.float32))

    def scores(saved: Record) -> Scores:
        return Scores(tensor(saved["values"]), array(saved["among"], np.bool_), saved["details"])

    def contribution(saved: Record) -> Contribution:
        return Contribution(
            variable=saved["variable"],
            site=saved["site"],
            alone=scores(saved["alone"]),
            without=scores(saved["without"]),
            row_space=None if saved["row_space"] is None else scores(saved["row_space"]),
        )

    cluster_inputs = np.stack([array(inputs, np.int64) for inputs in record["clusters"]])
    converted: Record = {
        "learned": scores(record["learned"]),
        "controls": {name: scores(saved) for name, saved in record["controls"].items()},
        "clusters": Clusters.of(cluster_inputs),
        "changes": array(record["changes"], np.int64),
        "swaps": {name: array(saved, np.bool_) for name, saved in record["swaps"].items()},
        "from_itself": tensor(record["from_itself"]),
        "arbitrary_none": tensor(record["arbitrary_none"]),
        "contributions": [contribution(saved) for saved in record["contributions"]],
        "limits": Limits(**record["limits"]),
    }
    record.setdefault("among_answers", {})  # not every file has it
    for key in ("closeness", "margins", "accuracy", "among_answers"):
        converted[key] = {name: tensor(values) for name, values in record[key].items()}
    return Evidence(**(record | converted))
