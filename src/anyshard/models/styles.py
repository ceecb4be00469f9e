"""The ways in which one layer of a sublayer can be split.

The styled layers under one parent module form a sublayer, and that module may have no other parameters. It has
one row layer, whose inputs are its *inner* features. The plan divides those among the ranks, and each column
layer's style says how its outputs follow. A family may define a `ColumnStyle` of its own.

Styles only save memory and traffic: a linear layer that has none is cut by its outputs, which are then gathered.
"""

from anyshard.parallel.tensor import Split


class Style:
    """Says how one layer is split. Its name is the one that a `tp_plan` of transformers uses, where there is one."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return repr(self.name)


class ColumnStyle(Style):
    """The style of a linear layer whose outputs are divided among the ranks."""

    # Whether the layer's input has entered the region before, through a module whose style is `Scattered`.
    reads_region = False

    def fitting(self, size: int, inner: Split, kv: Split | None) -> Split | None:
        """The split of this many outputs, if they line up with the inner features."""
        return next((split for split in self.candidates(inner, kv) if split.size == size), None)

    def kv_features(self, outputs: int, inner: int) -> int:
        """How many of this layer's outputs would be keys, if it is the layer that gives them.

        Queries are never fewer than keys, so the plan takes the smallest number among the attention's layers.
        """
        return outputs

    def candidates(self, inner: Split, kv: Split | None) -> list[Split]:
        """The splits that the layer's outputs may have. The first of the right size is taken.

        `kv` is the split of the keys, and of the values. It is None outside attention.
        """
        raise NotImplementedError("a column style defines `candidates` or `fitting`")


class _Single(ColumnStyle):
    """Gives one thing: queries, keys, values, or an MLP's inner features."""

    def candidates(self, inner: Split, kv: Split | None) -> list[Split]:
        return [inner] if kv is None else [inner, kv]


class _FusedQkv(ColumnStyle):
    """Gives all queries, then all keys, then all values."""

    def kv_features(self, outputs: int, inner: int) -> int:
        return (outputs - inner) // 2

    def candidates(self, inner: Split, kv: Split | None) -> list[Split]:
        return [] if kv is None else [inner + kv + kv]


class _FusedPair(ColumnStyle):
    """Gives the gate of an MLP, then the features that it multiplies."""

    def candidates(self, inner: Split, kv: Split | None) -> list[Split]:
        return [inner + inner] if kv is None else []


class PerHead(ColumnStyle):
    """Gives any number of features for each query head in turn, such as a query and its gate."""

    def __init__(self, *, reads_region: bool = False) -> None:
        super().__init__("per_head")
        self.reads_region = reads_region

    def fitting(self, size: int, inner: Split, kv: Split | None) -> Split | None:
        return None if kv is None else inner.resized(size)

    def kv_features(self, outputs: int, inner: int) -> int:
        return inner


class Sliced(Style):
    """For a small parameter, or a module of them, whose first dim lines up with the outputs of a column layer.

    Every rank holds it whole, and the sublayer's code sees this rank's features of it.
    """

    def __init__(self, like: ColumnStyle) -> None:
        super().__init__(f"sliced_{like.name}")
        self.like = like


class Scattered(Style):
    """For a module that runs on whole values, such as a norm across all heads. Its output enters the region.

    Each rank takes the features that a column layer of the style `like` would give it, or else all of them.
    """

    def __init__(self, like: ColumnStyle | None = None) -> None:
        super().__init__("scattered")
        self.like = like


COLUMN = _Single("colwise")
FUSED_QKV = _FusedQkv("qkv_colwise")
FUSED_PAIR = _FusedPair("packed_colwise")
PER_HEAD = PerHead()
# A module of a sublayer that runs on whole values. Its linear layers are split like those outside any sublayer.
OUTSIDE = Style("outside")
# The linear layer that takes the inner features. The ranks' results are summed.
ROW = Style("rowwise")
# A module between the column and row layers that all ranks hold whole. Their gradients are summed.
REPLICATED = Style("replicated_with_grad_allreduce")

# The styles that a user's plan, or a model's own `tp_plan`, can name.
STYLES = {style.name: style for style in (COLUMN, ROW, FUSED_QKV, FUSED_PAIR, REPLICATED)}
