"""Generates text with a Qwen3 or Llama checkpoint, a token at a time, in isobit's kernels alone.

python examples/decode.py MODEL_DIR "The capital of France is"
"""

import argparse
from collections.abc import Callable, Iterator, Sequence

import torch
from transformers import AutoTokenizer

from isobit import edge


def bound(step: edge.JittedStep, inputs: Sequence[torch.Tensor]) -> Callable[[], Sequence]:
    """The step on whatever the inputs hold at the time. On a GPU it is one CUDA graph."""
    if not inputs[0].is_cuda:
        return lambda: step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step(*inputs)

    def replay() -> Sequence:
        graph.replay()
        return outputs

    return replay


def generate(model: edge.Pretrained, prompt: Sequence[int], count: int) -> Iterator[int]:
    """Yields the `count` tokens that follow the prompt, each the likeliest."""
    config, slots = model.step.config, len(prompt) + count
    x, cos, sin, mask, *caches = edge.example_inputs(config, slots, position=0)
    x, *caches = (each.to(model.embedding) for each in (x, *caches))
    cos, sin, mask = (each.to(x.device) for each in (cos, sin, mask))
    step = model.step.jit()
    run = bound(step, (x, cos, sin, mask, *caches))
    tokens = list(prompt)
    for position in range(slots - 1):
        x.copy_(model.embedding[tokens[position]])
        for tensor, angles in zip((cos, sin), edge.rope_angles(config, position), strict=True):
            tensor.copy_(angles)
        logits, *new = run()
        for cache, entry in zip(caches, new, strict=True):
            cache[:, :, position] = entry[:, :, 0]
        mask[..., position] = 0
        if position + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
            yield tokens[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with the checkpoint and its tokenizer")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = edge.load_pretrained(arguments.model, torch.bfloat16, device)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer.encode(arguments.prompt)
    if not tokens:
        parser.error("the prompt is empty")
    for token in generate(model, tokens, arguments.tokens):
        if token == tokenizer.eos_token_id:
            break
        tokens.append(token)
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
