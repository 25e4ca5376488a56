"""`isobit replay`: recomputes served requests in the interpreter, a layer at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from isobit import ops
from isobit._model_files import CONFIGS, model_folder
from isobit._planning import interpreting
from isobit.exact import _parts
from isobit.exact._attention import Sequences
from isobit.exact._checkpoint import Checkpoint, read_config
from isobit.exact._decoder import Decoder
from isobit.exact._weights import Tensors, read_head, read_layer
from isobit.exact.records import Record

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
_EMBEDDING = "model.embed_tokens.weight"
_TOKENS_AT_ONCE, _LOGITS_AT_ONCE = 1024, 128


def _batches(records: Sequence[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    count = 0
    for record in records:
        if batch and count + len(record.tokens) > _TOKENS_AT_ONCE:
            yield batch
            batch, count = [], 0
        batch.append(record)
        count += len(record.tokens)
    yield batch


class _Batch:
    """Some records, and their stream as it is between two layers."""

    def __init__(self, records: list[Record], embedding: Tensor) -> None:
        self.records = records
        # A record's last token predicts nothing.
        self._lengths = [len(each.tokens) - 1 for each in records]
        self.x = embedding[[token for each in records for token in each.tokens[:-1]]]
        self.residual: Tensor | None = None

    def sequences(self) -> Sequences:
        return Sequences(self._lengths, self._lengths, self.x.device)

    def differences(self, hidden: Tensor, head: _parts.Matrix) -> Iterator[str]:
        """The first of each record that has one."""
        for record, rows in zip(self.records, hidden.split_with_sizes(self._lengths), strict=True):
            places = [place for place, value in enumerate(record.served) if value is not None]
            tokens = torch.tensor(record.tokens)
            values = [
                ops.log_probs(_parts.linear(rows[some - 1], head), tokens[some, None])[:, 0]
                for some in torch.tensor(places).split_with_sizes(_pieces(len(places)))
            ]
            for place, value in zip(places, torch.cat(values).tolist(), strict=True):
                served = record.served[place]
                assert served is not None
                if value != served and not (math.isnan(value) and math.isnan(served)):
                    yield _difference(record, place, served, value)
                    break


def _pieces(count: int) -> list[int]:
    return [min(_LOGITS_AT_ONCE, count - start) for start in range(0, count, _LOGITS_AT_ONCE)]


def _difference(record: Record, place: int, served: float, value: float) -> str:
    generated = place - record.prompt_length
    which = f"prompt_token_ids[{place}]" if generated < 0 else f"token_ids[{generated}]"
    hint = ""
    if math.isclose(served, value, rel_tol=1e-5):
        hint = "\nthe two are so close that the file may have lost digits; an f32 needs nine"
    return (
        f"{record.origin}: {which}, the token {record.tokens[place]}, was served with the "
        f"log-probability {served:.9g}, but the model gives {value:.9g}{hint}"
    )


def _embedded(checkpoint: Checkpoint, records: Sequence[Record]) -> list[_Batch]:
    embedding = checkpoint.read(_EMBEDDING)
    if embedding.dim() != 2:
        raise ValueError(f"{_EMBEDDING} is {list(embedding.shape)}, but must be a matrix")
    for record in records:
        if max(record.tokens) >= len(embedding):
            raise ValueError(
                f"{record.origin}: the token {max(record.tokens)} is not among the model's "
                f"{len(embedding)}"
            )
    return [_Batch(each, embedding) for each in _batches(records)]


def _run_layer(
    checkpoint: Checkpoint, decoder: Decoder, index: int, batches: Sequence[_Batch], bar: Any
) -> None:
    prefix = f"model.layers.{index}."
    tensors = Tensors(prefix, checkpoint.under(prefix).items())
    weights = read_layer(tensors, decoder.heads, is_transposed=decoder.family == "gpt_oss")
    for batch in batches:
        sequences = batch.sequences()
        rope = decoder.rope_at(sequences.positions())
        try:
            batch.x, batch.residual = decoder.layer(
                index, weights, batch.x, batch.residual, rope, sequences.attend
            )
        except ValueError as error:
            raise ValueError(f"{prefix[:-1]}: {error}") from None
        bar.update(len(batch.x))


def replay(model: str, records: Sequence[Record], target: str, dtype_name: str) -> int:
    """Prints what it found, and returns the exit status."""
    if dtype_name not in ("", *_DTYPES):
        raise ValueError(f"--dtype must be {' or '.join(_DTYPES)}, not {dtype_name!r}")
    with interpreting(target):
        ops.log_probs(torch.zeros(1, 1))  # A wrong target is refused before any download.
    folder = model_folder(model, only=[*CONFIGS, "*.safetensors", "*.safetensors.index.json"])
    config = read_config(folder)
    dtype = _DTYPES[dtype_name or ("f16" if config.dtype == torch.float16 else "bf16")]
    decoder, checkpoint = Decoder(config, dtype), Checkpoint(folder, config, dtype)
    if empty := sum(each.is_empty for each in records):
        print(f"skipped {empty} of {len(records)} records, whose completions are empty")
        records = [each for each in records if not each.is_empty]
    batches = _embedded(checkpoint, records)
    work = sum(len(batch.x) for batch in batches) * (len(decoder.windows) + 1)
    differences: list[str] = []
    style = "{percentage:3.0f}% |{bar}| {elapsed}, {remaining} left"
    with interpreting(target), tqdm(total=work, bar_format=style, leave=False, disable=None) as bar:
        for index in range(len(decoder.windows)):
            _run_layer(checkpoint, decoder, index, batches, bar)
        stored = {f"lm_head.{name}": each for name, each in checkpoint.under("lm_head.").items()}
        if config.tie_word_embeddings and not stored:
            stored = {"lm_head.weight": checkpoint.read(_EMBEDDING)}
        head, norm = read_head(Tensors("", stored.items())), checkpoint.read("model.norm.weight")
        for batch in batches:
            differences += batch.differences(
                decoder.final_norm(batch.x, batch.residual, norm), head
            )
            bar.update(len(batch.x))
    if differences:
        print(f"{differences[0]}\n{len(differences)} of {len(records)} records differ on {target}")
        return 1
    count = sum(value is not None for each in records for value in each.served)
    print(f"all {count} log-probabilities of {len(records)} records are those of {target}")
    return 0
