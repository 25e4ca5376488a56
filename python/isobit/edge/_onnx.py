"""Exports the step as ONNX that phones' converters accept."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from isobit.edge._config import require_count
from isobit.edge._inputs import input_names, input_shapes, output_names
from isobit.edge._module import DecodeStep
from isobit.edge._pretrained import load_pretrained

if TYPE_CHECKING:  # Only an export needs the library, and it is slow to import.
    import onnx_ir

MANIFEST_VERSION = 1
OPSET = 18
MOST_CACHE_SLOTS = 1 << 20
# A protobuf message must stay under 2 GiB, and the graph itself takes a little of that.
MOST_INLINE_BYTES = 2_000_000_000


def export_onnx(module: DecodeStep, cache_len: int, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Writes the step as an f32 graph of fixed shapes, and returns its manifest.

    Weights past 2 GB go to a second file, `path` with ".data" appended. A failed export leaves
    existing files as they were.
    """
    _check_request(cache_len, Path(path))
    with _staged(Path(path)) as staged:
        return _write_graph(module, cache_len, staged)


def export_checkpoint(model: str, cache_len: int, path: Path) -> None:
    """`isobit export-onnx`: writes the graph, and its manifest beside it."""
    _check_request(cache_len, path)
    if path.suffix.lower() != ".onnx":
        raise ValueError(f"{path} must end in .onnx")
    step = load_pretrained(model).step
    with _staged(path) as staged:
        manifest = _write_graph(step, cache_len, staged)
        staged.with_suffix(".manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
        written = sorted(path.with_name(each.name) for each in staged.parent.iterdir())
    for each in written:
        print(f"wrote {each} ({each.stat().st_size:,} bytes)")


def _check_request(cache_len: int, path: Path) -> None:
    require_count("cache_len", cache_len)
    if cache_len > MOST_CACHE_SLOTS:
        raise ValueError(f"cache_len is {cache_len}, but the limit is {MOST_CACHE_SLOTS}")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} exists and is not a file")


@contextlib.contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """Yields that name in an empty folder, whose files move beside `path` if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".isobit-partial-", dir=path.parent) as folder:
        yield Path(folder, path.name)
        for file in list(Path(folder).iterdir()):
            file.replace(path.with_name(file.name))


def _write_graph(module: DecodeStep, cache_len: int, path: Path) -> dict[str, Any]:
    import onnx
    import onnx_ir

    model = _trace(_in_f32(module), cache_len)
    make_convertible(model.graph)
    is_large = 4 * sum(weight.numel() for weight in module.parameters()) > MOST_INLINE_BYTES
    external_data = f"{path.name}.data" if is_large else None
    onnx_ir.save(model, path, format="protobuf", external_data=external_data)
    onnx.checker.check_model(path, full_check=True)

    def shapes(values: Any) -> dict[str, list[int]]:
        return {value.name: list(value.shape) for value in values}

    return {
        "version": MANIFEST_VERSION,
        "cache_len": cache_len,
        "config": dataclasses.asdict(module.config),
        "opset": OPSET,
        "inputs": shapes(model.graph.inputs),
        "outputs": shapes(model.graph.outputs),
        "external_data": external_data,
    }


def _in_f32(module: DecodeStep) -> DecodeStep:
    """A twin on the CPU, which shares the weights that need no conversion."""
    with torch.device("meta"):
        twin = DecodeStep(module.config)
    weights = {name: each.to("cpu", torch.float32) for name, each in module.state_dict().items()}
    twin.load_state_dict(weights, assign=True)
    return twin.eval()


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It warns of its own deprecations, and of torchvision's absence."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.setLevel(level)


def _trace(module: DecodeStep, cache_len: int) -> onnx_ir.Model:
    # Tracing reads only their shapes, so their pages are never touched.
    inputs = tuple(torch.empty(shape) for shape in input_shapes(module.config, cache_len))
    with _quiet_exporter():
        program = torch.onnx.export(
            module,
            inputs,
            input_names=input_names(module.config),
            output_names=output_names(module.config),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model


def make_convertible(graph: onnx_ir.Graph) -> None:
    """Removes what Qualcomm's converters reject, or raises RuntimeError if it can't."""
    for node in graph:
        # The exporter's notes hold stack traces, with the paths of this machine.
        node.metadata_props.clear()
        if node.op_type == "Reshape":
            # It matters only to a size of 0, and the step has none.
            node.attributes.pop("allowzero", None)
        takes_axes = node.op_type in ("Squeeze", "Unsqueeze")
        shapes = [axes.shape for axes in node.inputs[1:] if takes_axes and axes]
        if node.op_type == "IsNaN" or any(shape is None or len(shape) != 1 for shape in shapes):
            raise RuntimeError(
                f"PyTorch {torch.__version__} exported {node.op_type} in a form that phones' "
                f"converters reject: {node}"
            )
