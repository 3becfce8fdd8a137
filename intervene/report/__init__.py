"""Reports: one HTML file each, which needs nothing else to open."""

from intervene.report.pages import Provenance, patch_page, sweep_page
from intervene.report.pictures import patch_picture, sweep_picture
from intervene.report.tokens import tokens_of

__all__ = ["Provenance", "patch_page", "patch_picture", "sweep_page", "sweep_picture", "tokens_of"]
