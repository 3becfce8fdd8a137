import matplotlib
import pytest
from matplotlib import pyplot

from intervene.architectures import modifications
from tests.support.browser import browser  # noqa: F401
from tests.support.command_errors import no_weights  # noqa: F401
from tests.support.hub import hub  # noqa: F401

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def unseen_hooks(monkeypatch):
    """Hides a test's hooks from the library, so that they can watch or disturb the shortcuts."""
    monkeypatch.setattr(modifications, "_HARMLESS_HOOKS", (*modifications._HARMLESS_HOOKS, "tests"))
