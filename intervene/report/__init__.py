"""Reports: one HTML file each, which needs nothing else to open."""

from intervene.report.pages import Provenance, patch_page, steering_page, sweep_page
from intervene.report.pictures import map_picture, methods_picture, patch_picture, sweep_picture
from intervene.report.results import results_of
from intervene.report.tokens import tokens_found

__all__ = [
    "Provenance",
    "map_picture",
    "methods_picture",
    "patch_page",
    "patch_picture",
    "results_of",
    "steering_page",
    "sweep_page",
    "sweep_picture",
    "tokens_found",
]
