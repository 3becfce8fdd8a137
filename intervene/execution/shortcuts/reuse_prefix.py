"""Replacing the tokens before the first edit by their cached keys and values."""

from dataclasses import replace
from typing import Any

from intervene.architectures import HookPoint
from intervene.architectures.network import Network
from intervene.execution.shortcuts.base import Shortcut, unknown_code
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Workload
from intervene.execution.storage.prefix_kv import SharedPrefixes, cache_keyword


class ReusePrefix(Shortcut):
    """Assumes that later tokens see earlier ones only through their keys and values."""

    name = "reuse_prefix"
    summary = "tokens before the site are not run again"
    requires = ("skip_upstream",)
    takes_memory = True

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        architecture = workload.network.architecture
        return bool(
            plan.blocks(workload.groups)
            and workload.tokens
            and architecture.is_causal
            and (architecture.language_head is not None or architecture.classifies)
            and cache_keyword(workload.network.collator)
            and workload.needs.latest_start.any()
        )

    def objection(self, workload: Workload) -> str | None:
        architecture, collator = workload.network.architecture, workload.network.collator
        if reason := why_no_reuse(workload.network):
            return reason
        table = workload.tokens
        if architecture.classifies and table:
            last_ids = {table.rows[row].fields["input_ids"][-1] for row in workload.data.bases}
            if collator.pad_id in last_ids:
                return (
                    "a prompt ends in the padding token, so the classifier reads an earlier token"
                )
        return None

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        rows = workload.tokens.rows if workload.tokens else []
        prefixes = SharedPrefixes.of(rows, groups=[])
        end = HookPoint(plan.blocks(workload.groups)[-1], "output")
        return [replace(plan, prefixes=prefixes, prefix_end=end)]


def why_no_reuse(network: Network) -> str | None:
    """Why the model may not go on rightly from padded keys and values, if it may not."""
    architecture = network.architecture
    core: Any = architecture.core
    if reason := unknown_code(network):
        return reason
    if not architecture.is_from_transformers:
        return "the model is not from transformers"
    config = core.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if getattr(core, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
        return "some layers mix tokens by other means than full or sliding attention"
    takes_positions = "position_ids" in network.collator.parameters
    ignores_columns = takes_positions or architecture.is_padding_invariant
    if not ignores_columns or getattr(config, "attn_temperature_tuning", False):
        return "the model counts positions by their column, which padding would shift"
    return None
