"""The exact step on the weights of an engine's model. vLLM and SGLang name its parts alike."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from isobit._frameworks import Tensor
from isobit.engines import _metrics
from isobit.engines._startup import Unsupported, say
from isobit.exact import _parts
from isobit.exact._decoder import Attend, Decoder
from isobit.exact._weights import Tensors, read_head, read_layer


def refusal(error: Exception) -> str:
    return f"ISOBIT_ENGINE=exact: {error}"


@contextlib.contextmanager
def at_start_up() -> Iterator[None]:
    try:
        yield
    except (ValueError, Unsupported) as error:
        raise ValueError(refusal(error)) from None


def skip(*_: Any, **__: Any) -> None:
    pass


def _tensors_of(module: Any, prefix: str, inner: str = "") -> Tensors:
    named = {name: x for name, x in module.named_parameters(inner) if "attn.attn." not in name}
    for path, experts in module.named_modules():
        if matrices := getattr(experts, "isobit_packed", None):
            # The parameters of the scales are stubs by now.
            stale = [name for name in named if name.startswith((f"{path}.w13_", f"{path}.w2_"))]
            named = {name: x for name, x in named.items() if name not in stale or "bias" in name}
            weights = matrices.weights(**matrices.storage_in(experts))
            named[f"{path}.w13_weight"], named[f"{path}.w2_weight"] = weights.values()
    return Tensors(prefix, named.items())


class ExactModel:
    """It holds views of the weights, and no copy."""

    def __init__(
        self, model: Any, embed: Callable[[Tensor], Tensor], decoder: Decoder, vocabulary: int
    ) -> None:
        self._model, self.embed, self._decoder, self._vocabulary = model, embed, decoder, vocabulary

    def find_weights(self) -> None:
        self._layers = [
            read_layer(_tensors_of(layer, f"layers.{index}."), self._decoder.heads)
            for index, layer in enumerate(self._model.model.layers)
        ]
        self._head = read_head(_tensors_of(self._model.lm_head, "", "lm_head"))

    def announce(self) -> None:
        say(f"all {len(self._layers)} layers, the log-probabilities and the sampling are exact")
        _metrics.start()

    def run(self, x: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
        """From the embeddings to the final norm, with an attention for each layer."""
        residual, rope = None, self._decoder.rope_at(positions)
        for index, (weights, attend) in enumerate(zip(self._layers, attends, strict=True)):
            x, residual = self._decoder.layer(index, weights, x, residual, rope, attend)
        return self._decoder.final_norm(x, residual, self._model.model.norm.weight)

    def run_with(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The forward pass that the warm-up takes."""
        return self.run(self.embed(tokens), positions, [attend] * len(self._layers))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return _parts.linear(hidden_states, self._head)[:, : self._vocabulary]
