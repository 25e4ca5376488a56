"""The records of served requests that `isobit replay` reads: JSON Lines, one request to a line."""

import json
import math
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

FORMAT, VERSION = "isobit-records", 1
HEADER = json.dumps({"format": FORMAT, "version": VERSION})

_MOST_BYTES = 256 << 20
_KEYS = ("id", "prompt_token_ids", "prompt_logprobs", "token_ids", "logprobs")
# The rest of a server's choice, which has no bearing on a log-probability.
_IGNORED = ("index", "text", "finish_reason", "stop_reason", "routed_experts")
_ONE_LINE = "each record must be a JSON object on one line, not indented or in an array"


def from_vllm(output: Any) -> list[str]:
    """A line for each completion of a RequestOutput, whose request must have set `logprobs`."""

    def own(tokens: Sequence[int], scores: Any) -> list[float | None]:
        pairs = zip(tokens, scores, strict=True)
        return [each[token].logprob if each else None for token, each in pairs]

    prompt = {"id": output.request_id, "prompt_token_ids": list(output.prompt_token_ids)}
    if output.prompt_logprobs:
        prompt["prompt_logprobs"] = own(output.prompt_token_ids, output.prompt_logprobs)
    if any(each.logprobs is None for each in output.outputs):
        raise ValueError(f"request {output.request_id} has no log-probabilities; set logprobs=0")
    return [
        json.dumps(
            prompt
            | {"token_ids": list(each.token_ids), "logprobs": own(each.token_ids, each.logprobs)}
        )
        for each in output.outputs
    ]


class Record(NamedTuple):
    origin: str  # The file and the line, and any id.
    tokens: list[int]  # The prompt, and then what was generated.
    served: list[float | None]  # For each token, its log-probability as an f32.
    prompt_length: int

    @property
    def is_empty(self) -> bool:
        return all(each is None for each in self.served)


def read(path: Path) -> list[Record]:
    """Whatever is wrong with the file is a ValueError that names its line."""
    records = []
    for number, line in _content_lines(path):
        origin = f"{path}:{number}"
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise ValueError(f"{origin}: it is not JSON: {cause}; {_ONE_LINE}") from None
        try:
            if not isinstance(fields, dict):
                raise ValueError(_ONE_LINE)
            if "format" in fields or "version" in fields:
                _check_header(fields)
            else:
                records.append(_record(origin, fields))
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from None
    if all(each.is_empty for each in records):
        raise ValueError(f"{path} holds no record with a log-probability to compare")
    return records


def _content_lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise ValueError(f"{path} can't be read: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{path} is past the limit of {_MOST_BYTES >> 20} MiB; split it")
    text = data.decode(json.detect_encoding(data), "replace")
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            yield number, line


def _check_header(fields: dict[str, Any]) -> None:
    version = fields.get("version")
    if fields.get("format") != FORMAT or type(version) is not int or version < 1:
        raise ValueError(f"a line with a format or a version must be {HEADER}")
    if version > VERSION:
        raise ValueError(
            f"these records are of version {version}, from a newer isobit; upgrade to use them"
        )
    if len(fields) > 2:
        raise ValueError(f"the header must be a line of its own: {HEADER}")


def _record(origin: str, fields: dict[str, Any]) -> Record:
    if unknown := sorted(fields.keys() - {*_KEYS, *_IGNORED}):
        raise ValueError(f"the key {unknown[0]!r:.80} is unknown; the keys are {', '.join(_KEYS)}")
    prompt, completion = _tokens(fields, "prompt_token_ids"), _tokens(fields, "token_ids")
    if not prompt:
        raise ValueError("prompt_token_ids must have a token")
    _unnest(fields, prompt)
    served = _scores(fields, "prompt_logprobs", len(prompt))
    if served[0] is not None:
        raise ValueError(
            "prompt_logprobs must start with null, as nothing predicts the first token"
        )
    served += _scores(fields, "logprobs", len(completion))
    if completion and all(each is None for each in served):
        raise ValueError("the record has no log-probability to compare")
    name = f" (id {fields['id']!r:.80})" if "id" in fields else ""
    return Record(origin + name, prompt + completion, served, len(prompt))


def _unnest(fields: dict[str, Any], prompt: list[int]) -> None:
    """Makes plain lists of the log-probabilities that a server's choice has in objects."""
    if isinstance(nested := fields.get("logprobs"), dict):
        fields["logprobs"] = nested.get("token_logprobs", nested)
    scores = _list(fields, "prompt_logprobs")
    for place, (token, each) in enumerate(zip(prompt, scores, strict=False)):
        if isinstance(each, dict) and isinstance(own := each.get(str(token)), dict):
            scores[place] = own.get("logprob", each)


def _list(fields: dict[str, Any], key: str) -> list[Any]:
    values = [] if fields.get(key) is None else fields[key]
    if not isinstance(values, list):
        raise ValueError(f"{key} must be a list, not {values!r:.80}")
    return values


def _tokens(fields: dict[str, Any], key: str) -> list[int]:
    for place, token in enumerate(tokens := _list(fields, key)):
        if type(token) is not int or token < 0:
            raise ValueError(f"{key}[{place}] must be a token's id, not {token!r:.80}")
    return tokens


def _scores(fields: dict[str, Any], key: str, count: int) -> list[float | None]:
    values = [None] * count if fields.get(key) is None else _list(fields, key)
    if len(values) != count:
        raise ValueError(f"{key} has {len(values)} values for {count} tokens")
    for place, value in enumerate(values):
        if value is not None and (
            type(value) not in (int, float) or 3.4028235e38 < abs(value) < math.inf
        ):
            raise ValueError(f"{key}[{place}] must be an f32 or null, not {value!r:.80}")
    return [
        None if each is None else struct.unpack("f", struct.pack("f", each))[0] for each in values
    ]
