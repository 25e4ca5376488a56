"""isobit's log-probabilities and sampling, in the place of SGLang's."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from isobit import ops
from isobit._frameworks import Tensor
from isobit.engines._startup import wrap
from isobit.exact import _parts


class ExactLogSoftmax(torch.overrides.TorchFunctionMode):
    """SGLang scores prompts with PyTorch's function, in the midst of its own bookkeeping."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.log_softmax:
            return ops.log_probs(args[0])
        return func(*args, **kwargs or {})


def _draw(_: Any, sampler: Any, output: Any, info: Any, *rest: Any) -> Tensor:
    logits, positions = output.next_token_logits, rest[-1]
    if info.facts.all_greedy:
        return _parts.likeliest(logits)
    # SGLang turns a temperature of 0 into a top-k of 1, which would draw among equal logits.
    temperature = info.temperatures[:, 0].masked_fill(info.top_ks == 1, 0)
    seeds = info.sampling_seeds
    if seeds is None:  # No request of the batch has one.
        seeds = torch.randint(1 << 62, temperature.shape, device=logits.device)
    # All the filters or none, and as aligned copies, so that there are only two kernels.
    filters = {"top_k": info.top_ks, "top_p": info.top_ps, "min_p": info.min_ps}
    filters = {name: x.clone() for name, x in filters.items()} if info.facts.truncates else {}
    return ops.sample(logits, seeds, positions.long() + 1, temperature, **filters)


def _sample(
    original: Callable[..., Tensor], pipeline: Any, output: Any, batch: Any, **more: Any
) -> Tensor:
    """The scores come first, since penalties, biases and masks overwrite the logits."""
    scores = ops.log_probs(output.next_token_logits) if batch.return_logprob else None
    tokens = original(pipeline, output, batch, **more)
    if scores is not None:
        wanted = batch.top_logprobs_nums, batch.token_ids_logprobs
        found = pipeline.sampler.output_logprob_processor.compute_logprobs(scores, *wanted, tokens)
        found.write_output_to(output)
    return tokens


def _score(_: Any, pipeline: Any, output: Any, batch: Any) -> None:
    """For a batch that generates nothing."""
    if batch.token_ids_logprobs:
        wanted = batch.top_logprobs_nums, batch.token_ids_logprobs
        with ExactLogSoftmax():
            pipeline.sampler.compute_logprobs_only(output, *wanted, preprocess_fn=lambda x: x)


def install() -> None:
    pipeline = "sglang.srt.sampling.sampling_pipeline:SamplingPipeline"
    wrap("sglang.srt.layers.sampler:Sampler", "forward", _draw)
    wrap(pipeline, "sample", _sample)
    wrap(pipeline, "compute_logprobs_only", _score)
