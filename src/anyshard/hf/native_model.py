"""Describes one of transformers' models, once it is quantized, to the native decoder."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from anyshard._native import (
    Activation,
    ActivationFunction,
    Attention,
    Gates,
    HeadCounts,
    Layer,
    Linear,
    Mlp,
    Model,
    Norm,
    OutputLayer,
    Rotary,
    Router,
)
from anyshard.decoder import Decoder, DecoderSizes
from anyshard.distributed import MeshContext
from anyshard.hf.fast_path.layer_code import ATTENTIONS
from anyshard.hf.native_parts import (
    Unsupported,
    counts_of,
    describe_activation,
    describe_embedding,
    describe_linear,
    describe_norm,
    describe_stack,
    floats,
    kernel_of,
    own_part,
    whole_bias,
)
from anyshard.hf.pipeline.stages import held_layers
from anyshard.models.families import DecoderSpec, MixtureSpec
from anyshard.models.heads import Heads
from anyshard.models.moe_forward import ExpertsForward, GatheringExpertsForward
from anyshard.parallel.tensor import GatheringForward, GatheringRowForward
from anyshard.quant import packed_weight

_GATES = {None: Gates.NONE, "halves": Gates.HALVES, "pairs": Gates.PAIRS}


class BaseModel(NamedTuple):
    """A stack of decoder layers with its embeddings, and with what is known of its split."""

    module: Any
    spec: DecoderSpec
    heads: Mapping[str, Heads]  # of this rank, by the attention's name within the module
    context: MeshContext | None


def describe(base: BaseModel, causal_model: nn.Module | None = None) -> Decoder:
    """Makes the native form, or raises Unsupported. It gives logits if the model with the output layer is given."""
    try:
        return _Describer(base).decoder(causal_model)
    except AttributeError as error:
        raise Unsupported(f"it lacks a part that its family's spec needs ({error})") from None


class _Describer:
    def __init__(self, base: BaseModel) -> None:
        self._module, self._spec, self._heads, self._context = base
        self._config = self._module.config
        self._rank = self._context.rank if self._context else 0
        self._described: list[str] = []  # the names of the modules and parameters that have a place
        self._rotaries: dict[str, int] = {}  # an index for each prefix of the rotary embedding's attributes
        self._hidden: list[int] = []
        self._kv_heads = self._head_dim = 0
        self._largest_key_biases: list[float] = []

    def decoder(self, causal_model: nn.Module | None) -> Decoder:
        spec, config = self._spec, self._config
        if not spec.applies_to(config):
            raise Unsupported("its family's spec does not cover its config")
        if not getattr(config, "is_causal", True):  # transformers then gives any family a bidirectional mask
            raise Unsupported("its config turns off the causal mask")
        if config._attn_implementation not in ATTENTIONS:
            raise Unsupported(f"its attention is {config._attn_implementation}")
        every_layer = self._module.get_submodule(spec.layers)
        if not 0 < len(every_layer) == config.num_hidden_layers:
            raise Unsupported("it has no layers, or not as many as its config says")
        held = held_layers(every_layer)
        is_first_stage = held.start == 0
        windows = [spec.window(config, index) for index in held]
        tokens = describe_embedding(*self._part(spec.tokens)) if is_first_stage else None
        positions = describe_embedding(*self._part(spec.positions)) if spec.positions else None
        layers = [self._layer(index, window) for index, window in zip(held, windows)]
        rotaries, final_norm = list(map(self._rotary, self._rotaries)), self._norm(spec.final_norm)
        output, vocabulary = self._output_layer(causal_model) if causal_model and is_first_stage else (None, None)
        self._require_all_described()
        try:
            model = Model(
                rank=self._rank,
                hidden=self._hidden,
                tokens=tokens,
                positions=positions,
                input_scale=getattr(self._module, spec.input_scale) if spec.input_scale else 1.0,
                rotaries=rotaries,
                layers=layers,
                final_norm=final_norm,
                output=output,
                has_last_layer=held.stop == len(every_layer),
            )
        except ValueError as mismatch:  # each part is sound, but they do not fit together
            raise Unsupported(str(mismatch)) from None
        sizes = DecoderSizes(len(held), self._kv_heads, self._head_dim, sum(self._hidden), vocabulary)
        is_last_stage = held.stop == len(every_layer)
        return Decoder(model, sizes, windows, self._largest_key_biases, self._context, is_first_stage, is_last_stage)

    def _part(self, name: str) -> tuple[Any, str]:
        self._described.append(name)
        owner, _, member = name.rpartition(".")
        if (part := getattr(self._module.get_submodule(owner), member)) is None:
            raise Unsupported(f"it lacks {name}, which its family's spec needs")
        return part, name

    def _require_all_described(self) -> None:
        described = set(self._described)
        for name in self._module.state_dict(keep_vars=True):
            parts = name.split(".")
            if described.isdisjoint(".".join(parts[: count + 1]) for count in range(len(parts))):
                raise Unsupported(f"its family's spec has no place for {name}")

    def _norm(self, name: str) -> Norm:
        return describe_norm(*self._part(name), self._spec.norm_weight_offset)

    def _optional_norm(self, layer: str, name: str | None) -> Norm | None:
        return None if name is None else self._norm(f"{layer}.{name}")

    def _layer(self, index: int, window: int | None) -> Layer:
        spec, name = self._spec, f"{self._spec.layers}.{index}"
        layer = self._module.get_submodule(name)
        has_experts = spec.mixture is not None and spec.mixture.experts in dict(layer.named_modules())
        return Layer(
            attention=self._attention(name, index, window),
            mlp=self._mixture(name, spec.mixture) if spec.mixture and has_experts else self._mlp(name),
            before_attention=self._norm(f"{name}.{spec.before_attention}"),
            before_mlp=self._norm(f"{name}.{spec.before_mlp}"),
            after_attention=self._optional_norm(name, spec.after_attention),
            after_mlp=self._optional_norm(name, spec.after_mlp),
            scale=getattr(layer, spec.sublayer_scale) if spec.sublayer_scale else 1.0,
        )

    def _attention(self, layer: str, index: int, window: int | None) -> Attention:
        spec, name = self._spec, f"{layer}.{self._spec.attention}"
        attention = self._module.get_submodule(name)
        if attention.layer_idx != index or not attention.is_causal:
            raise Unsupported(f"{name} is not causal, or uses another layer's cache")
        qkv_proj, features = self._projection(layer, spec.qkv_proj)
        o_proj, inner = self._last_linear(f"{layer}.{spec.o_proj}")
        head_dim, heads = attention.head_dim, self._heads.get(name)
        query_heads = inner[self._rank] // head_dim
        self._head_dim, self._kv_heads = head_dim, max(0, features // head_dim - query_heads) // 2
        key_bias = whole_bias([self._part(f"{layer}.{each}") for each in spec.qkv_proj])[query_heads * head_dim :]
        self._largest_key_biases.append(max(key_bias[: self._kv_heads * head_dim].abs().tolist(), default=0.0))
        sinks = None
        if spec.sinks:
            sinks = floats(*self._part(f"{name}.{spec.sinks}"))
            sinks = sinks[heads.query.start : heads.query.stop] if heads else sinks
        prefix = spec.rotary_prefix(attention) if spec.rotary else None
        softcap = getattr(attention, spec.softcap) if spec.softcap else None
        return Attention(
            heads=HeadCounts(
                head_dim=head_dim,
                query_count=query_heads,
                kv_count=self._kv_heads,
                queries_per_kv=heads.queries_per_kv if heads else query_heads // max(1, self._kv_heads),
                first=heads.first if heads else 0,
            ),
            qkv_proj=qkv_proj,
            o_proj=o_proj,
            inner=inner,
            query_norm=self._optional_norm(layer, spec.query_norm),
            key_norm=self._optional_norm(layer, spec.key_norm),
            rotary=None if prefix is None else self._rotaries.setdefault(prefix, len(self._rotaries)),
            window=window,
            scaling=attention.scaling,
            softcap=softcap or 0.0,
            sinks=sinks,
        )

    def _rotary(self, prefix: str) -> Rotary:
        frequencies = floats(*self._part(f"{self._spec.rotary}.{prefix}inv_freq"))
        scale, _ = self._part(f"{self._spec.rotary}.{prefix}attention_scaling")
        return Rotary(frequencies=frequencies, scale=scale)

    def _projection(self, layer: str, names: tuple[str, ...]) -> tuple[list[Linear], int]:
        """Linear layers that read one input, and their number of outputs on this rank."""
        parts = [self._part(f"{layer}.{name}") for name in names]
        widths = [kernel_of(*part).out_features for part in parts]
        # The native code sees only the total, which it divides equally between keys and values, or gate and up.
        if len(set(widths[-2:])) > 1:
            raise Unsupported(f"{' and '.join(names[-2:])} differ in width")
        return [describe_linear(*part) for part in parts], sum(widths)

    def _last_linear(self, name: str) -> tuple[Linear, list[int]]:
        """The last linear layer of a sublayer, and how many of its inputs each rank computes."""
        linear, _ = self._part(name)
        kernel = kernel_of(linear, name)
        if isinstance(linear.forward, GatheringRowForward):
            self._hidden, inner = counts_of(linear.forward.outputs), counts_of(linear.forward.split)
        elif self._context is None:
            self._hidden, inner = [kernel.out_features], [kernel.in_features]
        else:
            raise Unsupported(f"{name} was not split for it, as the model was not loaded in float32 on the CPU")
        return describe_linear(linear, name), inner

    def _mlp(self, layer: str) -> Mlp:
        spec = self._spec
        down_proj, inner = self._last_linear(f"{layer}.{spec.down_proj}")
        return Mlp(
            up_proj=self._projection(layer, spec.up_proj)[0],
            down_proj=down_proj,
            inner=inner,
            activation=describe_activation(self._module.get_submodule(f"{layer}.{spec.activation}")),
            gates=Gates.HALVES if spec.is_gated else Gates.NONE,
        )

    def _mixture(self, layer: str, spec: MixtureSpec) -> Mlp:
        experts, name = self._part(f"{layer}.{spec.experts}")
        forward = experts.forward
        split = forward if isinstance(forward, GatheringExpertsForward) else None
        if not split and (self._context or type(forward) is not ExpertsForward):
            raise Unsupported(f"{name} is not quantized, or was not split for it")
        up, down = forward.spec.stacks
        up_biases: list[Tensor] = []
        down_biases: list[Tensor] = []
        if up.bias and down.bias:
            up_split = forward.spec.up_split(split.inner) if split else None
            up_biases = list(floats(own_part(getattr(experts, up.bias), up.bias, up_split, dim=1), up.bias, ndim=2))
            own = split.own_outputs if split else slice(None)
            down_biases = list(floats(getattr(experts, down.bias), down.bias, ndim=2)[:, own])
        down_proj = describe_stack(getattr(experts, down.name), f"{name}.{down.name}", down_biases)
        if spec.is_clamped:
            activation = Activation(ActivationFunction.CLAMPED_SWIGLU, slope=experts.alpha, limit=experts.limit)
        else:
            activation = describe_activation(experts.act_fn)
        return Mlp(
            up_proj=[describe_stack(getattr(experts, up.name), f"{name}.{up.name}", up_biases)],
            down_proj=down_proj,
            inner=counts_of(split.inner) if split else [packed_weight(getattr(experts, down.name)).format.k],
            activation=activation,
            gates=_GATES[forward.spec.gates],
            router=self._router(f"{layer}.{spec.router}", spec),
        )

    def _router(self, name: str, spec: MixtureSpec) -> Router:
        router, _ = self._part(name)
        bias = getattr(router, "bias", None)
        return Router(
            weight=floats(router.weight, f"{name}.weight", ndim=2),
            bias=None if bias is None else floats(bias, f"{name}.bias"),
            experts=len(router.weight),
            top_k=router.top_k,
            renormalizes=bool(spec.renormalizes(router)),
        )

    def _output_layer(self, causal_model: Any) -> tuple[OutputLayer, int]:
        spec, linear = self._spec, causal_model.lm_head
        if isinstance(linear.forward, GatheringForward):
            vocabulary = counts_of(linear.forward.split)
        else:
            vocabulary = [kernel_of(linear, "lm_head").out_features]
        output = OutputLayer(
            linear=describe_linear(linear, "lm_head"),
            vocabulary=vocabulary,
            divisor=getattr(self._config, spec.logit_divisor) if spec.logit_divisor else 1.0,
            softcap=(getattr(self._config, spec.logit_softcap) if spec.logit_softcap else None) or 0.0,
        )
        return output, sum(vocabulary)
