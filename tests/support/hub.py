"""A stand-in for the Hub."""

import sys

import pytest
import transformers
from huggingface_hub import constants, file_download

from tests.support import loopback


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with loopback.serving() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        # Before version 1, the module that downloads keeps a copy of the template.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        cache = constants.HF_HUB_CACHE  # of which transformers 4 keeps a copy
        monkeypatch.setattr(transformers.utils.hub, "TRANSFORMERS_CACHE", cache, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
        monkeypatch.setattr(sys, "path", [*sys.path])
        monkeypatch.chdir(tmp_path)
        # transformers keeps a client, which has the endpoint of the test that first used it.
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
        yield server
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
