"""Nothing outside `execution/` reaches into an executor, or assigns to one."""

import ast
from pathlib import Path

import pytest

import intervene as iv

PACKAGE = Path(iv.__file__).parent


def is_executor(node):
    name = getattr(node, "id", None) or getattr(node, "attr", "")
    return name.lstrip("_") == "executor"


def intrusions(code):
    for node in ast.walk(ast.parse(code)):
        if not isinstance(node, ast.Attribute):
            continue
        is_assigned = isinstance(node.ctx, ast.Store)
        reaches_in = is_executor(node.value) and (is_assigned or node.attr.startswith("_"))
        changes_a_part = is_assigned and is_executor(getattr(node.value, "value", None))
        if reaches_in or changes_a_part or node.attr in ("_runner", "_plain", "runner"):
            yield ast.unparse(node)


def test_the_package_keeps_out():
    files = [file for file in PACKAGE.rglob("*.py") if PACKAGE / "execution" not in file.parents]
    assert [found for file in files for found in intrusions(file.read_text("utf-8"))] == []


@pytest.mark.parametrize(
    "line",
    [
        "run._runner.cache",
        "self.executor._split",
        "executor.data = 1",
        "executor.config.replay = 0",
    ],
)
def test_each_kind_of_intrusion_is_seen(line):
    assert list(intrusions(line))
