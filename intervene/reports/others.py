"""The report of an evaluation, and of any result that needs no layout of its own."""

import ast
import re
from typing import Any

from intervene.analysis.circuits.circuit import Circuit
from intervene.analysis.evaluate import Evaluation
from intervene.errors import InputError
from intervene.methods.localist import Search
from intervene.metrics import METRICS
from intervene.reports import methods, pictures
from intervene.reports.pages import Part, Provenance
from intervene.reports.results import with_interval
from intervene.reports.wording import node_in_words
from intervene.results.base import AnalysisResult
from intervene.results.scores import Score
from intervene.results.tables import Table
from intervene.training.plots import plot_training
from intervene.training.result import Fit

_TITLES = {"Fit": "A fit", "Circuit": "A circuit", "Search": "A search of neurons"}
_HEADINGS = {"low": "95% low", "high": "95% high", "kl": "KL divergence"}
_EDGES = 10
_SCORE = "value", "low", "high"


def of_evaluation(result: Evaluation) -> Part:
    """The score beside that with no intervention, and the first examples."""
    first = next(iter(result.metrics.values()), result)
    has_swaps, facts = bool(first.by_variable), first._scores.metric
    metric = methods.metric_in_words(first.metric) if has_swaps else facts.in_words
    if first.metric not in METRICS:
        metric = f"mean of the measure “{facts.in_words}”"
    if result.texts:
        metric += " of the text that the model writes"
    finding = f"On {first.count} examples, the {metric} is {with_interval(first)}"
    if first._is_edited:
        finding += f", against {with_interval(first.no_intervention)} with no intervention"
    body = [
        [row["examples"], row["metric"].replace("_", " "), *(f"{row[x]:z.3f}" for x in _SCORE)]
        for row in result.rows
        if _adds_to_the_table(row, first)
    ]
    examples = result._call.examples if result._call else []
    answers = {"answer": result.texts or result.predictions}
    if first._is_edited:
        answers = {"with no intervention": result.unedited_texts, **answers}
    values = {
        "scores": Table(["examples", "metric", "score", "95% low", "95% high"], body),
        "notes": result._notes(),
        "examples": examples,
        "answers": {heading: texts for heading, texts in answers.items() if texts},
        "example_scores": first.scores[: len(examples)].tolist(),
        "metric": facts.in_words,
    }
    control = ", with the intervention and without it" if first._is_edited else ""
    return Part(
        title="An evaluation",
        finding=f"{finding}.",
        template="evaluation.html",
        values=values,
        methods=f"We measured the {metric} on {first.count} examples{control}. {methods.INTERVALS}",
        provenance=Provenance.of(result),
        fallbacks=result.plan.fallbacks,
    )


def _adds_to_the_table(row: dict[str, Any], result: Evaluation) -> bool:
    """A group that has every example only repeats the first row."""
    if row["examples"] == "no intervention":
        return result._is_edited
    return bool(row["examples"] == "all" or row["count"] < result.count)


def of_score(score: Score) -> Part:
    """A lone score, such as a paired difference."""
    finding = f"The result is {with_interval(score)}, over {score.count} examples"
    return Part(
        title="A score",
        finding=f"{finding}, by the measure “{score.metric.replace('_', ' ')}”.",
        template="evaluation.html",
        values={"scores": Table([], []), "notes": [], "examples": []},
        methods="",
        provenance=Provenance({"measure": score.metric.replace("_", " ")}),
    )


def of_result(result: AnalysisResult) -> Part:
    """What the result prints, with its plot."""
    name, table = type(result).__name__, result._table()
    words = re.sub(r"(?<!^)(?=[A-Z])", " ", name).capitalize()
    summary = " ".join(f"{text.strip().rstrip('.:')}." for text in result._summary())
    if isinstance(result, Circuit):
        table = _edges_table(result)
    if isinstance(result, Search):
        table = Table(table.header, [[_starts(row[0]), *row[1:]] for row in table.body])
    values = {
        "result": result,
        "picture": _picture(result),
        "table": Table([_heading(key) for key in table.header], table.body),
        "notes": result._notes(),
        "has_nodes": isinstance(result, Circuit),
    }
    return Part(
        title=_TITLES.get(name, words),
        finding=summary,
        template="result.html",
        values=values,
        methods=methods.of_result(result),
        provenance=Provenance.of(result),
    )


def _edges_table(circuit: Circuit) -> Table:
    edges = list(circuit)[:_EDGES]
    if not circuit.scores:
        return Table(["edge"], [[node_in_words(edge)] for edge in edges])
    return Table(
        ["edge", "score"], [[node_in_words(x), f"{circuit.scores[x]:+.4g}"] for x in edges]
    )


def _starts(text: str) -> str:
    """A placement of windows of neurons, from how it prints."""
    starts = [item for basis in ast.literal_eval(text) for item in basis.items()]
    return ", ".join(f"{variable} from neuron {first}" for variable, first in starts)


def _heading(key: str) -> str:
    if key in _HEADINGS:
        return _HEADINGS[key]
    return " ".join("validation" if word == "val" else word for word in key.split("_"))


def _picture(result: Any) -> bytes | None:
    if isinstance(result, Fit):
        return pictures.png(plot_training({"the fit": result}))
    if not (hasattr(result, "plot") and result.rows):
        return None
    try:
        return pictures.png(result.plot())
    except InputError:  # it has more curves than a plot holds, and the table still shows some
        return None
