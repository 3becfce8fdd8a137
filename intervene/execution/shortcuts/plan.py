"""How to run a workload: all that the shortcuts can set, and that the cache and runner obey."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from torch import Tensor, nn

from intervene.architectures import HookPoint
from intervene.execution.batching.edit_rows import EditRows
from intervene.execution.batching.graph_capture import GraphedPasses
from intervene.execution.batching.uploads import Uploads
from intervene.execution.storage.prefix_kv import SharedPrefixes
from intervene.execution.storage.resume import BatchCopy, ResumePoint
from intervene.hooks.core import Hook
from intervene.hooks.monkeypatch import Override
from intervene.inputs import Inputs, Layout
from intervene.sites import Locations, Site
from intervene.utils.activations import Ints


@dataclass(frozen=True)
class PassInfo:
    """One call of the model that is about to run, for shortcuts that add hooks to it.

    Attributes:
        points: The tensors that the pass edits or reads.
        last_block: The last block that runs, if it runs to its end and the pass needs no more of
            it than the tokens from `first_used` on.
        width: The number of tokens in a padded row.
        lengths: The number of tokens that each row has in this pass.
        first_used: The first of them whose result is used.
        gives_output: Whether the pass goes on to the model's output. Otherwise it fills the cache.
        uploads: Takes any indices that the hooks will need.
        rows: The inputs, as rows of the dataset's table.
        layout: Where their tokens are in the batch.
        edits: Those that the pass makes.
    """

    points: frozenset[HookPoint]
    last_block: nn.Module | None
    width: int
    lengths: Ints
    first_used: Ints
    gives_output: bool
    uploads: Uploads
    rows: Ints
    layout: Layout
    edits: Sequence[EditRows] = ()


@dataclass(frozen=True)
class ActivationSlice:
    """Which of an activation's equal slices a site is: one head, say, or the only slice."""

    place: int
    count: int
    size: int


# Takes the inputs of a batch and its edited copies, and gives the inputs and hooks of their pass.
JoinCopies = Callable[
    [Inputs, Sequence[BatchCopy]], AbstractContextManager[tuple[Inputs, list[Hook]]]
]


@dataclass(frozen=True)
class ExecutionPlan:
    """The shortcuts in use, and what they have set. Any plan with a shortcut caches the sources.

    Attributes:
        shortcuts: The name of each, with which of its variants was taken.
        resume_points: Where a base resumes, for each group of locations.
        prefixes: If given, a base runs only from its first edited token on, behind cached keys and
            values. All of `resume_points` then lie in one list of blocks.
        prefix_end: Where a pass that only caches keys and values can stop.
        trims_head: Whether the output head sees only the positions that have a label.
        head: The output head, if passes end before it, so that a readout can take its place.
        join: Makes one pass of several edited copies of a batch.
        slices: The sites whose swaps can be stacked, and what each is of its activation.
        full_mask: Turns a padding mask into the attention's own, for a number of queries.
        graphs: Replays training passes as CUDA graphs.
        overrides: Faster forms of some modules' `forward`.
        hooks: Each gives more hooks for a pass.
    """

    shortcuts: Mapping[str, int] = field(default_factory=dict)
    resume_points: Mapping[Locations, ResumePoint] = field(default_factory=dict)
    prefixes: SharedPrefixes | None = None
    prefix_end: HookPoint | None = None
    trims_head: bool = False
    head: nn.Linear | None = None
    join: JoinCopies | None = None
    slices: Mapping[Site, ActivationSlice] = field(default_factory=dict)
    full_mask: Callable[[Tensor, int], Tensor] | None = None
    graphs: GraphedPasses | None = None
    overrides: Mapping[nn.Module, Override] = field(default_factory=dict)
    hooks: tuple[Callable[[PassInfo], list[Hook]], ...] = ()

    def blocks(self, groups: Sequence[Locations]) -> Sequence[nn.Module]:
        """The one list of blocks in which all of `groups` resume, or none if there is no such."""
        resumes = [self.resume_points.get(group) for group in groups]
        blocks = resumes[0].blocks if resumes[0] else ()
        if all(resume is not None and resume.blocks == blocks for resume in resumes):
            return blocks
        return ()

    def hooks_for(self, info: PassInfo) -> list[Hook]:
        """The hooks that the shortcuts add to one pass."""
        return [hook for make_hooks in self.hooks for hook in make_hooks(info)]
