"""A page from its parts. The same results always give the same page."""

import base64
import importlib.metadata
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2

from intervene import __version__
from intervene.metrics import METRICS, facts_by_name
from intervene.reports import citations
from intervene.reports.results import heading_of
from intervene.reports.wording import node_in_words, plain
from intervene.results.base import AnalysisResult


@dataclass(frozen=True)
class Provenance:
    """What a reader needs to get a result again.

    Attributes:
        command: What was typed, if a command made the result.
        notes: How its files were read and divided, and any shortcut that was left out.
    """

    settings: Mapping[str, Any]
    command: str | None = None
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, result: AnalysisResult) -> "Provenance":
        """From the call that gave `result`. One that was loaded or derived has no settings."""
        call = result._call
        if call is None:
            return cls({})
        return cls({"analysis": call.analysis.replace("_", " "), **call.settings})


@dataclass(frozen=True, kw_only=True)
class Part:
    """The report of one result.

    Attributes:
        finding: What was found, in a sentence.
        template: What follows the finding, filled from `values`.
        methods: What was done, for a paper.
    """

    title: str
    finding: str
    template: str
    values: Mapping[str, Any]
    methods: str
    provenance: Provenance
    fallbacks: Mapping[str, str] = field(default_factory=dict)


def page_of(parts: Sequence[Part], title: str | None = None) -> bytes:
    """The HTML file."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("intervene.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "facts": facts_by_name,
        "fixed": _fixed,
        "heading": heading_of,
        "ignores_labels": _ignores_labels,
        "node": node_in_words,
        "plain": plain,
        "png": _data_url,
    }
    bodies = [templates.get_template(part.template).render(part.values) for part in parts]
    methods = " ".join(dict.fromkeys(part.methods for part in parts if part.methods))
    models = dict.fromkeys(filter(None, (part.provenance.settings.get("model") for part in parts)))
    subject = parts[0].title if len(parts) == 1 else f"{len(parts)} results"
    versions = {"intervene": __version__, "Python": platform.python_version()}
    for package in ("torch", "transformers", "numpy"):
        versions[package] = importlib.metadata.version(package)
    page = templates.get_template("page.html").render(
        title=title or (f"{subject} on {', '.join(models)}" if models else subject),
        parts=list(zip(parts, bodies, strict=True)),
        models=list(models),
        methods=methods,
        papers=citations.cited_in(methods),
        versions=versions,
    )
    return page.encode()


def _data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _fixed(value: float, places: int = 2) -> str:
    return f"{value:z.{places}f}"


def _ignores_labels(metric: str) -> bool:
    return metric in METRICS and METRICS[metric].ignores_labels
