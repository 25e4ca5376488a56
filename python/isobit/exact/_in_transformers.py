"""`make_exact`: a model of transformers keeps its modules and tensors, and runs the exact step."""

import dataclasses
import functools
import itertools
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.activations import ACT2FN
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from isobit._packed import Packed
from isobit.exact import _parts
from isobit.exact._attention import Sequences
from isobit.exact._decoder import Decoder, inexact
from isobit.exact._weights import Layer, Tensors, read_head, read_layer

Model = TypeVar("Model")
# Later versions of transformers have the shorter name.
_CACHE = "cache" if "cache" in BaseModelOutputWithPast.__annotations__ else "past_key_values"
_RANDOM_IN_TRAINING = ("attention_dropout", "router_jitter_noise")
_SILUS = (torch.nn.SiLU, type(ACT2FN["silu"]))
# Beside a family's own file, these hold the plain and quantised modules that the step stands for.
_KNOWN_CODE = (
    "torch.nn.modules.linear",
    "transformers.integrations.finegrained_fp8",
    "transformers.integrations.mxfp4",
    "compressed_tensors.",
    "isobit.",
)


def make_exact(model: Model) -> Model:
    """Has isobit compute the whole model, with the bits of an exact engine. Returns `model`.

    A token's logits then don't depend on its batch, its padding or a cache, and gradients flow. A
    part that isn't exact is a ValueError that names it, and leaves the model as it was.
    """
    whole: Any = model
    try:
        if not hasattr(whole, "base_model"):
            raise ValueError(f"it takes a model of transformers, not {type(model).__name__}")
        decoder, base = Decoder(whole.config, whole.dtype), whole.base_model
        _check_modules(whole, decoder)
        layers = [_read(decoder, index, layer) for index, layer in enumerate(base.layers)]
    except ValueError as error:
        raise ValueError(f"make_exact: {error}") from None
    base.forward = functools.partial(_run_model, whole, decoder)
    for index, (layer, weights) in enumerate(zip(base.layers, layers, strict=True)):
        layer.forward = functools.partial(_run_layer, layer, decoder, index)
        if weights.moe and decoder.family == "gpt_oss":
            _lay_by_rows(layer.mlp.experts)
    _take_head(whole)
    return model


def _check_modules(model: Any, decoder: Decoder) -> None:
    base = model.base_model
    home = f"transformers.models.{decoder.family}.modeling_{decoder.family}"
    if not any(kind.__module__ == home and "forward" in vars(kind) for kind in type(base).mro()):
        raise inexact(f"{type(base).__name__}, which has code of its own,")
    for name, child in model.named_children() if model is not base else ():
        if name == "lm_head":
            _read_head(child)
        elif child is not base:
            raise inexact(f"the model's {name}")
    if any(hasattr(layer, "_hf_hook") for layer in base.layers):
        raise inexact("a model that a device_map has split or offloaded")
    for name, module in model.named_modules():
        if module in (*base.layers, base.norm, base.rotary_emb, getattr(model, "lm_head", None)):
            _check_code(decoder, name, module)


def _check_code(decoder: Decoder, name: str, module: Any) -> None:
    """The step takes this module's tensors and never calls it, so other code would be left out."""
    source = str(getattr(module.forward, "func", module.forward).__module__)
    if name.endswith("act_fn"):
        is_known = type(module) in _SILUS and "forward" not in vars(module)
    else:
        is_known = source.startswith((f"transformers.models.{decoder.family}.", *_KNOWN_CODE))
    if not is_known:
        raise inexact(f"{name}, a {type(module).__name__} whose forward is from {source},")


def _read(decoder: Decoder, index: int, layer: Any) -> Layer:
    named = dict([*layer.named_parameters(), *layer.named_buffers()])
    for name, form in getattr(getattr(layer.mlp, "experts", None), "_isobit_forms", {}).items():
        named[f"mlp.experts.{name}"] = Packed(named[f"mlp.experts.{name}"], form)
    tensors = Tensors(f"layers.{index}.", named.items())
    weights = read_layer(tensors, decoder.heads, is_transposed=decoder.family == "gpt_oss")
    for name, module in layer.named_modules(prefix=f"layers.{index}"):
        if module is not layer:
            _check_code(decoder, name, module)
    return weights


def _read_head(head: Any) -> _parts.Matrix:
    return read_head(
        Tensors("", [*head.named_parameters("lm_head"), *head.named_buffers("lm_head")])
    )


def _lay_by_rows(experts: Any) -> None:
    """The parameters keep their shapes and values. Their bytes move to where a GPU wants them."""
    for weight in experts.parameters():
        if weight.dim() == 3 and type(weight) is torch.nn.Parameter:
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.mT.contiguous().mT


def _take_head(model: Any) -> None:
    if model is not model.base_model:
        model.lm_head.forward = functools.partial(_run_head, model.lm_head)


def _run_head(head: Any, hidden_states: Tensor) -> Tensor:
    matrix = _read_head(head)
    logits = _parts.linear(hidden_states.reshape(-1, hidden_states.shape[-1]), matrix)
    return logits.view(*hidden_states.shape[:-1], len(matrix.weight))


@dataclasses.dataclass
class _Step:
    """The layers see only the tokens that aren't padding, as the rows of one matrix."""

    mask: Tensor  # [B, earlier + new], on the CPU.
    width: int  # The new columns.
    rows: Tensor  # Where the new tokens are among all B * width.
    sequences: Sequences
    rope: _parts.Rope
    cache: Any
    router_logits: list[Tensor] | None

    def padded(self, x: Tensor) -> Tensor:
        zeros = x.new_zeros(len(self.mask) * self.width, *x.shape[1:])
        return zeros.index_copy(0, self.rows, x).view(len(self.mask), self.width, *x.shape[1:])

    def attend(
        self, index: int, q: Tensor, k: Tensor, v: Tensor, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        if self.cache is not None:
            kept = self.cache.update(*(self.padded(x).transpose(1, 2) for x in (k, v)), index)
        if not len(q):  # A step of only padding just extends the cache.
            return q
        if self.cache is None or self.mask.shape[1] == self.width:
            return self.sequences.attend(q, k, v, window, sinks)
        # A cache for a window has dropped its first columns, whether or not they were padding.
        mask = self.mask[:, -kept[0].shape[2] :]
        held, needed = mask.sum(1), self.mask.sum(1)
        new = self.mask[:, -self.width :].sum(1)
        if (
            (held < (needed if window is None else needed.minimum(new + window - 1))) & (new > 0)
        ).any():
            raise ValueError(
                "make_exact: the cache has dropped tokens of a window; pad on the left"
            )
        batches, columns = mask.nonzero().to(q.device).unbind(1)
        k, v = (x[batches, :, columns] for x in kept)
        return self.sequences.attend(q, k, v, window, sinks, held.tolist())


def _read_mask(given: Any, shape: list[int]) -> Tensor:
    """On the CPU. Padding has 0, and a token has 1 or the number of its sequence."""
    if given is None:
        return torch.ones(shape, dtype=torch.bool)
    if not isinstance(given, Tensor) or list(given.shape) != shape:
        found = list(given.shape) if isinstance(given, Tensor) else type(given).__name__
        raise ValueError(f"attention_mask is {found}, but must be {shape}")
    mask = given.cpu()
    if (mask < 0).any() or (mask.is_floating_point() and not mask.any()):
        raise ValueError(
            "attention_mask has negative values or only 0.0, as an additive mask does; pass "
            "integers, with 1 for a token and 0 for padding"
        )
    return mask


def _packed_lengths(labels: Tensor, earlier: int, positions: Tensor | None) -> list[int]:
    """The sequences' lengths if a row has several. `positions` are those of the new tokens."""
    batches, columns = labels.nonzero().unbind(1)
    # Cached tokens have at least the positions that counting them gives.
    places = labels.bool().cumsum(1)[batches, columns] - 1
    if positions is not None:
        places[columns >= earlier] = positions.to(places)
    in_row = batches.diff() == 0
    restarts = in_row & (places.diff() <= 0)
    if (in_row & ~restarts & (labels[batches, columns].diff() != 0)).any():
        raise ValueError(
            "attention_mask numbers several sequences in a row; pass position_ids that restart "
            "with each"
        )
    if not restarts.any():
        return []
    if earlier:
        raise ValueError(
            "position_ids restart in a row that continues a cache; give each sequence a row of "
            "its own, and pad on the left"
        )
    starts = (restarts | ~in_row).nonzero()[:, 0] + 1
    return [b - a for a, b in itertools.pairwise([0, *starts.tolist(), len(batches)])]


def _check_bounds(sequences: Sequences, settings: dict[str, Any]) -> None:
    for name, counts in (("cu_seq_lens_q", sequences.new), ("cu_seq_lens_k", sequences.lengths)):
        if (given := settings.get(name)) is None:
            continue
        if {*torch.as_tensor(given).flatten().tolist()} != {0, *itertools.accumulate(counts)}:
            raise ValueError(
                f"{name} needs position_ids that restart at its bounds, and only there"
            )


def _make_step(
    decoder: Decoder, x: Tensor, given: Any, positions: Tensor | None, cache: Any, routers: bool
) -> _Step:
    (batch, width), earlier = x.shape[:2], 0 if cache is None else cache.get_seq_length()
    if earlier and getattr(cache, "_isobit_is_packed", False):
        raise ValueError("a cache of packed sequences can't be continued; give each its own row")
    labels = _read_mask(given, [batch, earlier + width])
    mask = labels.bool()
    is_new = mask[:, earlier:]
    if not is_new.numel() or (cache is None and not is_new.any()):
        raise ValueError("there is no token to compute")
    rows = is_new.flatten().nonzero()[:, 0].to(x.device)
    if positions is not None:
        positions = positions.expand(batch, width).flatten()[rows]
    packed = _packed_lengths(labels, earlier, positions)
    if cache is not None:
        cache._isobit_is_packed = bool(packed)
    sequences = Sequences(
        packed or mask.sum(1).tolist(), packed or is_new.sum(1).tolist(), x.device
    )
    rope = decoder.rope_at(sequences.positions() if positions is None else positions)
    return _Step(mask, width, rows, sequences, rope, cache, [] if routers else None)


def _run_layer(layer: Any, decoder: Decoder, index: int, x: Tensor, step: _Step) -> Tensor:
    """The tensors are found anew, since a trainer may have replaced, sharded or added some."""
    attend = functools.partial(step.attend, index)
    weights = _read(decoder, index, layer)
    x, residual = decoder.layer(index, weights, x, None, step.rope, attend, step.router_logits)
    # This is the one rounding that the next norm would make of the two.
    return x + residual


def _run_model(
    model: Any,
    decoder: Decoder,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    **settings: Any,
) -> Any:
    base, config, cache = model.base_model, model.config, settings.get("cache", past_key_values)
    settings["use_cache"] = use_cache

    def is_on(name: str) -> bool:
        return bool(getattr(config, name, False) if settings.get(name) is None else settings[name])

    try:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass either input_ids or inputs_embeds")
        if input_ids is not None and input_ids.dim() != 2:
            raise ValueError(f"input_ids is {list(input_ids.shape)}, but must be [batch, length]")
        for name in ("output_attentions", *(_RANDOM_IN_TRAINING if base.training else ())):
            if is_on(name):
                raise inexact(name)
        if settings.get("is_causal") is False:
            raise inexact("attention that isn't causal")
        if base.training and base.gradient_checkpointing:
            if cache is not None:
                raise ValueError(
                    "gradient checkpointing can't use a cache in training; call model.eval() first"
                )
        elif cache is None and is_on("use_cache"):
            cache = DynamicCache(config=config)
        if cache is not None and type(cache) is not DynamicCache:
            raise inexact(f"a {type(cache).__name__}")
        x = base.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        routers = is_on("output_router_logits")
        step = _make_step(decoder, x, attention_mask, position_ids, cache, routers)
        _check_bounds(step.sequences, settings)
    except ValueError as error:
        raise ValueError(f"make_exact: {error}") from None
    _take_head(model)  # Resizing the vocabulary makes a new one.

    x, inputs = x.flatten(0, 1)[step.rows], []
    for layer in base.layers[: len(decoder.windows)]:
        if is_on("output_hidden_states"):
            inputs.append(step.padded(x))
        x = layer(x, step=step)
    last = step.padded(decoder.final_norm(x, None, base.norm.weight))
    fields: dict[str, Any] = {"last_hidden_state": last, _CACHE: cache}
    fields["hidden_states"] = (*inputs, last) if inputs else None
    if step.router_logits:
        fields["router_logits"] = tuple(step.padded(y).flatten(0, 1) for y in step.router_logits)
    output = (MoeModelOutputWithPast if decoder.has_experts else BaseModelOutputWithPast)(**fields)
    return output.to_tuple() if settings.get("return_dict") is False else output
