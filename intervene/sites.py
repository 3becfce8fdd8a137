"""Sites: frozen values that say where in a model to read or edit."""

from dataclasses import KW_ONLY, asdict, dataclass, fields
from typing import Any, Literal, NamedTuple

from intervene.errors import SiteError, suggest
from intervene.utils.indexing import (
    Ends,
    New,
    Selector,
    Token,
    as_token,
    hashable,
    normalise,
    whole_number,
)

Across = Literal["each", "concat", "mean"]
Side = Literal["input", "output", "input->output"]
PAIR = "->"  # joins what a transcoder reads with what it writes


@dataclass(frozen=True, repr=False)
class Site:
    """A place in a model at which to read or edit: a component, a layer, tokens and dimensions.

    A site is a frozen, hashable value that belongs to no model, so one site serves every model that
    has the component. For a module with no component name, use `Site.module`.

    Args:
        component: A name such as `"block_output"` or `"logits"`. `IntervenableModel.sites` lists
            them. For a transcoder, `"mlp_input->mlp_output"` reads both side by side, and an edit
            changes only the second.
        layer: Counts from 0; negative layers count from the end.
        token: An int, a slice, a list, an `iv.Ends`, an `iv.New`, the name of a span, or `None` for
            all. `"name:first"` and `"name:last"` are one end of a span. Tokens count over each
            row's unpadded tokens.
        head: An int, a slice or a list of attention heads, or `None` for all, side by side.
        dims: An int, a slice or a list of dimensions, or `None` for all. A basis sees only these.
        across: How several selected tokens are treated: `"each"` token by token, `"concat"` as one
            long vector, or `"mean"`, which writes a source's mean to every base token.
        pad_to: With `"concat"`, add zeros up to this many tokens, so that rows may differ in
            length. What an edit writes past a row's end is dropped.
        stack: Which list of blocks, if the model has several: `"encoder"` or `"decoder"`.

    Example:
        The residual stream after the fourth block, at each row's last token:

        >>> iv.Site("block_output", layer=3, token=-1)
        Site('block_output', layer=3, token=-1)

        Two dimensions of the last token, in a `[batch, tokens, width]` output of any module:

        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
        >>> site = iv.Site.module("0", token=-1, dims=[0, 2])
        >>> model(torch.arange(6.0).reshape(1, 2, 3), read={"h": site}).reads["h"]
        tensor([[[3., 5.]]])
    """

    component: str
    _: KW_ONLY
    layer: int | None = None
    token: Token = None
    head: Selector | None = None
    dims: Selector | None = None
    across: Across = "each"
    pad_to: int | None = None
    stack: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.component, str):
            raise SiteError(f"A site is named by a string, not by {type(self.component).__name__}.")
        modes = ("each", "concat", "mean")
        if self.across not in modes:
            raise SiteError(f"across={self.across!r} is unknown. {suggest(self.across, modes)}")
        if self.pad_to is not None:
            if self.across != "concat":
                raise SiteError("pad_to= needs across='concat'.")
            count = whole_number(self.pad_to, "pad_to", minimum=1, error=SiteError)
            object.__setattr__(self, "pad_to", count)
        if self.layer is not None:
            object.__setattr__(self, "layer", whole_number(self.layer, "layer", error=SiteError))
        object.__setattr__(self, "token", as_token(self.token, "token"))
        for name in ("head", "dims"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, normalise(getattr(self, name), name))
        if not isinstance(self.stack, str | None):
            raise SiteError(f"stack must be a name such as 'encoder', not {self.stack!r}.")

    @staticmethod
    def module(
        path: str,
        *,
        side: Side = "output",
        token: Token = None,
        dims: Selector | None = None,
        across: Across = "each",
        pad_to: int | None = None,
        key: int | str | None = None,
        call: int | None = None,
    ) -> "Site":
        """A site at the input or output of any submodule, named by its dotted path.

        A tensor with three axes is taken for `[batch, tokens, width]`. Any other has no token axis,
        and all its axes after the first make up the width.

        Args:
            path: The submodule's name in `net.named_modules()`.
            side: `"input"` or `"output"`, or for a transcoder `"input->output"`.
            token: An int, a slice, a list, the name of a span, or `None` for all.
            dims: An int, a slice or a list of dimensions, or `None` for all.
            across: How several tokens are treated: `"each"`, `"concat"` or `"mean"`, as in `Site`.
            pad_to: With `"concat"`, add zeros up to this many tokens.
            key: Which argument, tuple entry or mapping key holds the tensor. The default is the
                first tensor.
            call: Which call is meant, from 0, if one forward pass calls the module several times.

        Returns:
            A site that can be used wherever a named one can.
        """
        return ModuleSite(
            path,
            side=side,
            token=token,
            dims=dims,
            across=across,
            pad_to=pad_to,
            key=key,
            call=call,
        )

    def __hash__(self) -> int:
        # A step looks sites up thousands of times, so only the most telling fields are hashed.
        selectors = hashable(self.token), hashable(self.head), hashable(self.dims)
        return hash((self.component, self.layer, selectors))

    def __repr__(self) -> str:
        options = "".join(
            f", {field.name}={getattr(self, field.name)!r}"
            for field in fields(self)[1:]
            if getattr(self, field.name) != field.default
        )
        name = "Site.module" if isinstance(self, ModuleSite) else "Site"
        return f"{name}({self.component!r}{options})"


@dataclass(frozen=True, repr=False, kw_only=True)
class ModuleSite(Site):
    """What `Site.module` returns. Its `component` is the dotted path."""

    side: Side = "output"
    key: int | str | None = None
    call: int | None = None

    __hash__ = Site.__hash__

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.side not in ("input", "output", "input->output"):
            raise SiteError(
                f"side must be 'input' or 'output', or 'input->output', not {self.side!r}."
            )
        numeric_fields = ["call"] if isinstance(self.key, str) else ["call", "key"]
        for name in numeric_fields:
            if (value := getattr(self, name)) is not None:
                number = whole_number(value, name, minimum=0, error=SiteError)
                object.__setattr__(self, name, number)


class Location(NamedTuple):
    """A site that an intervention edits, in the examples that have a source for `variable`.

    With no variable, the edit needs no source, and applies to every example.
    """

    site: Site
    variable: str | None = None

    @property
    def source_site(self) -> Site:
        """Where the source is read."""
        return self.site


class CrossLocation(NamedTuple):
    """A `Location` whose source is read at another site."""

    site: Site
    variable: str
    source_site: Site


AnyLocation = Location | CrossLocation
Locations = tuple[AnyLocation, ...]


def is_pair(site: Site) -> bool:
    """Whether `site` reads one tensor and writes a later one, as a transcoder does."""
    return PAIR in (site.side if isinstance(site, ModuleSite) else site.component)


def require_site(value: object, what: str) -> Site:
    """`value`, which must be a site. `what` names it in the error."""
    if not isinstance(value, Site):
        raise SiteError(
            f"{what} must be a Site, not {type(value).__name__}. "
            "Use iv.Site(component, layer=...) or iv.Site.module(path)."
        )
    return value


def site_to_record(site: Site) -> dict[str, Any]:
    """A site as JSON data."""
    record = {field.name: selector_to_record(getattr(site, field.name)) for field in fields(site)}
    if isinstance(site, ModuleSite):
        del record["layer"], record["head"], record["stack"]
        record["path"] = record.pop("component")
    return record


def site_from_record(record: dict[str, Any]) -> Site:
    """The inverse of `site_to_record`."""
    options = {name: selector_from_record(value) for name, value in record.items()}
    return Site.module(**options) if "path" in options else Site(**options)


def selector_to_record(value: Any) -> Any:
    """A choice of tokens, heads or dimensions as JSON data. Any other value stays as it is."""
    if isinstance(value, slice):
        return {"start": value.start, "stop": value.stop, "step": value.step}
    return asdict(value) if isinstance(value, Ends | New) else value


def selector_from_record(record: Any) -> Any:
    """The inverse of `selector_to_record`."""
    if not isinstance(record, dict):
        return record
    if "first" in record:
        return Ends(**record)
    if "after" in record:
        return New(**record)
    return slice(record.get("start"), record.get("stop"), record.get("step"))
