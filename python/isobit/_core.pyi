import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

class CompileError(ValueError): ...

class View:
    def __init__(
        self,
        dtype: str,
        device: str,
        shape: Sequence[int],
        strides: Sequence[int],
        address: int = 0,
    ) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def strides(self) -> list[int]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...

class ExpertForm:
    activation: str
    gated: bool
    interleaved: bool
    limit: float | None
    limit_after_activation: bool
    alpha: float | None
    gate_softcap: float | None
    up_softcap: float | None
    has_biases: bool
    weight_on_input: bool
    normed: bool
    options: dict[str, Any]

class ModelRouter:
    choices: int
    scoring: str
    renormalize: bool
    has_bias: bool
    groups: int
    top_groups: int
    scale: float
    more: dict[str, Any]

class SharedExpert:
    width: int
    form: ExpertForm
    is_scaled: bool

class ModelLayer:
    experts: int
    top_k: int
    hidden: int
    channels: int
    width: int
    form: ExpertForm
    router: ModelRouter | None
    shared: SharedExpert | None

class WeightFormat:
    name: str
    packed_from: str
    group: int
    has_zeros: bool

class Parameter:
    name: str
    is_output: bool
    is_written: bool

class Kernel:
    source: str
    name: str
    declaration: str
    parameters: list[Parameter]
    @staticmethod
    def from_source(text: str, name: str, /) -> Kernel: ...
    @staticmethod
    def load(name_or_path: bytes | str, /) -> Kernel: ...
    @staticmethod
    def shipped_names() -> list[str]: ...
    def with_bindings(self, values: dict[str, int | str], /) -> Kernel: ...
    def static_bindings(self, arguments: Sequence[View], /) -> dict[str, int | str]: ...
    def outputs(self, inputs: Sequence[View], /) -> list[View]: ...

class DispatchPlan:
    def __init__(
        self,
        kernel: Kernel | None,
        views: Sequence[View],
        sources: Sequence[int],
        allocate: Callable[[], tuple[Any, ...]],
        workspace: Callable[[int], Any],
        stream: Callable[[], int],
        explain: Callable[[str], str],
        workspace_source: int,
        workspace_bytes: int,
    ) -> None: ...
    def prepare(self) -> int: ...

class Dispatcher:
    def __init__(self, exporter: Callable[[Any], tuple[object, int | None]], /) -> None: ...
    def call(
        self, planner: Callable[..., DispatchPlan], options: Hashable, *tensors: Any
    ) -> tuple[Any, ...]: ...
    def check(
        self, planner: Callable[..., DispatchPlan], options: Hashable, *tensors: Any
    ) -> None: ...
    def address(self, tensor: Any, /) -> int: ...
    def forget_plans(self) -> None: ...
    @staticmethod
    def interpret(target: str | None) -> str | None: ...
    def layout(
        self, tensor: Any, /
    ) -> tuple[tuple[int, int, int], str, list[int], list[int] | None, bool]: ...
    def reference(
        self, plan: DispatchPlan, tensors: tuple[Any, ...], target: str, /
    ) -> tuple[Any, ...]: ...
    def tune(self, plan: DispatchPlan, tensors: tuple[Any, ...], /) -> dict[str, Any]: ...

_Options = Mapping[str, bool | int | float | str | Sequence[str]]

class MoeScales(enum.Enum):
    BLOCK = 0
    CHANNEL = 1
    TENSOR = 2

def moe_source(
    activation: str,
    weight_on_input: bool,
    weights: str,
    codes: str | None,
    scales: MoeScales,
    scale_dtype: str,
    expert_map: bool,
    w1_bias: str | None,
    w2_bias: str | None,
    more: _Options,
) -> str: ...
def route_kernel(
    top_k: int,
    scoring: str,
    renormalize: bool,
    has_bias: bool,
    groups: int,
    top_groups: int,
    scale: float,
    more: _Options,
    /,
) -> Kernel: ...
def with_options(source: str, options: _Options, name: str, /) -> str: ...

# The format's number, the rows, the columns, the group, the scales' dtype, and any zeros.
_Packing = tuple[int, int, int, int, str, bool]
# The format's name, the values, the scales, the zeros, the global scale and the group.
_Weights = tuple[str, View, View | None, View | None, View | None, int]

def packing_of(weights: _Weights, /) -> _Packing: ...
def matrix_bytes(packing: _Packing, /) -> int: ...
def pack_workspace_bytes(weights: _Weights, packing: _Packing, storage: View, /) -> int: ...
def pack(
    weights: _Weights, packing: _Packing, storage: View, stream: int, workspace: View, /
) -> bool: ...
def packed_options(packing: _Packing, name: str, /) -> dict[str, bool | int | float | str]: ...
def packed_arguments(packing: _Packing, storage: View, /) -> list[View]: ...
def f32_bits(value: float, /) -> int: ...
def version() -> str: ...
def stats() -> dict[str, int]: ...
def prometheus_stats() -> str: ...
def set_launch_overlap(enabled: bool) -> None: ...
def model_layers(config: str, /) -> list[ModelLayer]: ...
def expert_forms(config: str, /) -> list[ExpertForm]: ...
def weight_format(config: str, /) -> WeightFormat: ...
def model_table(name: str, /) -> str: ...
