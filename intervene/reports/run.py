"""`report`: a page for any result."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from intervene.analysis.audit.report import Audit
from intervene.analysis.circuits.explanation import Explanation
from intervene.analysis.evaluate import Evaluation
from intervene.analysis.patching.result import PatchGrid
from intervene.analysis.steering.result import SteeringSweep
from intervene.analysis.sweeps.result import Sweep
from intervene.errors import InputError
from intervene.reports import alignments, others, patching, steering
from intervene.reports.pages import Part, page_of
from intervene.results.base import AnalysisResult
from intervene.results.scores import Score
from intervene.saving import archive

Reported = AnalysisResult | Score


def report(
    result: Reported | Iterable[Reported] | Mapping[str, Reported],
    out: str | os.PathLike[str],
    *,
    title: str | None = None,
) -> Path:
    """Write one HTML page that opens offline, for readers who write no code.

    It opens with the finding and its picture, then the controls, then examples. It ends with the
    settings, and a paragraph for a paper's methods section. The page holds some of your prompts.
    For a search, the model runs again on a few test examples, unless it is sharded.

    Args:
        result: That of any analysis or of `minus`, a list of them, or a dict of them by heading.
        out: The file, which must end in `.html`. An earlier one is replaced.
        title: The page's heading. The default names the analysis and the model.

    Returns:
        The file's path.

    Example:
        >>> import pathlib, tempfile
        >>> effects = iv.ace(lambda x: 2 * x[:, 0], torch.linspace(0, 1, 5)[:, None])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     page = iv.report(effects, pathlib.Path(folder, "report.html")).read_text("utf-8")
        >>> "To run it again" in page
        True
    """
    results: list[object] = [result]
    if isinstance(result, Mapping):
        results = list(result.values())
    elif isinstance(result, Iterable) and not isinstance(result, AnalysisResult | str):
        results = list(result)
    if not results:
        raise InputError("The list of results is empty.")
    file = Path(out).expanduser()
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"out must be a file whose name ends in .html, not {str(out)!r}.")
    parts = [_part_of(each) for each in results]
    if isinstance(result, Mapping):
        parts = [replace(part, title=str(name)) for name, part in zip(result, parts, strict=True)]
    page = page_of(parts, title)
    file.parent.mkdir(parents=True, exist_ok=True)
    archive.replace_file(file, page)
    return file


def _part_of(result: object) -> Part:
    match result:
        case Sweep():
            return alignments.of_sweep_alone(result)
        case Audit():
            return alignments.of_audit(result)
        case Explanation():
            return alignments.of_explanation(result)
        case PatchGrid():
            return patching.of_grid(result, result.flags)
        case SteeringSweep():
            return steering.of_sweep(result)
        case Evaluation():
            return others.of_evaluation(result)
        case AnalysisResult():
            return others.of_result(result)
        case Score():
            return others.of_score(result)
    raise InputError(
        "A report needs the result of an analysis, such as iv.locate or iv.evaluate, not "
        f"{type(result).__name__}."
    )
