"""What isobit, DLPack and the frameworks call each dtype."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    framework_name: str  # The same in PyTorch, NumPy, CuPy and ml_dtypes.
    dlpack_code: int
    bits: int


DTYPES = (
    *(DType(f"i{bits}", f"int{bits}", 0, bits) for bits in (8, 16, 32, 64)),
    *(DType(f"u{bits}", f"uint{bits}", 1, bits) for bits in (8, 16, 32, 64)),
    *(DType(f"f{bits}", f"float{bits}", 2, bits) for bits in (16, 32, 64)),
    DType("bf16", "bfloat16", 4, 16),
    DType("bool", "bool", 6, 8),
    DType("e4m3", "float8_e4m3fn", 10, 8),
    DType("e4m3fnuz", "float8_e4m3fnuz", 11, 8),
    DType("e5m2", "float8_e5m2", 12, 8),
)
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BY_FRAMEWORK_NAME = {dtype.framework_name: dtype for dtype in DTYPES}
BY_DLPACK = {(dtype.dlpack_code, dtype.bits, 1): dtype for dtype in DTYPES}
# DLPack's codes for all the floats of one byte, of which kernels take the ones above.
FLOAT8_CODES = {
    **{each.framework_name: each.dlpack_code for each in DTYPES if "float8" in each.framework_name},
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}

FLOATS = ("bf16", "f16", "f32")
INDICES = ("i32", "i64")
