#include "runtime/packing/layout.h"

#include <array>

#include "language/sizes.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace isobit {
namespace {

constexpr int64_t kPartAlignment = 16;
constexpr int64_t kMostPackedWeights = int64_t{1} << 40;

// One part of one matrix.
struct StoredPart {
  DType dtype;
  std::vector<int64_t> shape;
  std::optional<TensorView> runtime::PackedParts::* place = nullptr;  // Null for the codes.

  int64_t bytes() const {
    return TensorView::compact(nullptr, dtype, shape).elements() * size_of(dtype);
  }
};

void check_packing(const Packing& packing) {
  const auto [format, rows, columns, group, scale_dtype, has_zeros] = packing;
  const auto is_size = [](int64_t size) { return size >= 0 && size <= kMostPackedWeights; };
  if (!is_size(rows) || !is_size(columns) || (rows > 0 && columns > kMostPackedWeights / rows)) {
    fail(ErrorKind::Argument, "a packed matrix can't be {} by {}: it has from 0 to 2^40 weights",
         rows, columns);
  }
  if (format > PackedFormat::Int4) {
    fail(ErrorKind::Argument, "{} is not a packed format", static_cast<int>(format));
  }
  const bool has_scales = scale_dtype == DType::BF16 || scale_dtype == DType::F16;
  if (format == PackedFormat::Int4 && (group < 1 || !is_size(group) || !has_scales)) {
    fail(ErrorKind::Argument, "packed int4 needs a group of 1 or more, and scales of bf16 or f16");
  }
}

std::vector<StoredPart> stored_parts(const Packing& packing) {
  using runtime::PackedParts;
  check_packing(packing);
  const int64_t n = packing.rows;
  const int64_t k = packing.columns;
  const StoredPart nibbles{DType::U32, {ceil_div(k, 32), 4 * n}};
  // As in formats.kern.
  const auto groups = [&](int64_t group) {
    return std::vector{ceil_div(k, group), round_up(n, 16)};
  };
  switch (packing.format) {
    case PackedFormat::Plain:
      return {{DType::BF16, {n, k}}};
    case PackedFormat::Lossless:
      return {{DType::U32, {ceil_div(k, 32), 12 * n}},
              {DType::U32, {ceil_div(k, 128), n}},
              {DType::U32, {ceil_div(n * ceil_div(k, 128), 128), 16}}};
    case PackedFormat::Mxfp4:
      return {nibbles, {DType::U8, groups(runtime::kMxfp4Group), &PackedParts::scales}};
    case PackedFormat::Nvfp4:
      return {nibbles,
              {DType::E4M3, groups(runtime::kNvfp4Group), &PackedParts::scales},
              {DType::F32, {n}, &PackedParts::global_scales}};
    case PackedFormat::Int4:
      break;
  }
  std::vector<StoredPart> parts{nibbles,
                                {packing.scale_dtype, groups(packing.group), &PackedParts::scales}};
  if (packing.has_zeros) parts.push_back({DType::U8, groups(packing.group), &PackedParts::zeros});
  return parts;
}

int64_t alignment_for(const Packing& packing) {
  return packing.format == PackedFormat::Plain ? size_of(DType::BF16) : kPartAlignment;
}

void check_storage(const Packed& packed) {
  const TensorView& storage = packed.storage;
  const int64_t bytes = matrix_bytes(packed.packing);
  const int last = storage.rank - 1;
  if (last < 0 || storage.rank >= kMaxRank) {
    fail(ErrorKind::Argument, "packed storage has {} axes, but must have from 1 to {}",
         storage.rank, kMaxRank - 1);
  }
  if (storage.dtype != DType::U8 || storage.shape[last] != bytes ||
      (bytes > 1 && storage.strides[last] != 1)) {
    fail(ErrorKind::Argument,
         "packed storage is {}{}, but must be u8 with a contiguous last axis of {}",
         name_of(storage.dtype), language::shape_text(storage.sizes()), bytes);
  }
  auto low_bits = reinterpret_cast<uintptr_t>(storage.data);
  for (int axis = 0; axis < last; ++axis) {
    if (storage.shape[axis] > 1) low_bits |= static_cast<uint64_t>(storage.strides[axis]);
  }
  if (storage.elements() > 0 && low_bits % alignment_for(packed.packing) != 0) {
    fail(ErrorKind::Argument, "each matrix of packed storage must start at a multiple of {} bytes",
         alignment_for(packed.packing));
  }
}

}  // namespace

std::string_view runtime::format_name(PackedFormat format) {
  constexpr std::array kNames{"plain", "lossless", "mxfp4", "nvfp4", "int4"};
  return kNames.at(static_cast<size_t>(format));
}

TensorView runtime::moved_by(TensorView view, int64_t bytes) {
  view.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(view.data) + bytes);
  return view;
}

runtime::PackedParts runtime::parts_of(const Packed& packed) {
  check_storage(packed);
  const TensorView& storage = packed.storage;
  PackedParts parts;
  int64_t offset = 0;
  for (const StoredPart& part : stored_parts(packed.packing)) {
    std::vector<int64_t> shape(storage.shape.begin(), storage.shape.begin() + storage.rank - 1);
    shape.insert(shape.end(), part.shape.begin(), part.shape.end());
    TensorView view = TensorView::compact(storage.data, part.dtype, shape, storage.device);
    for (int axis = 0; axis < storage.rank - 1; ++axis) {
      view.strides[axis] = storage.strides[axis] / size_of(part.dtype);
    }
    (part.place ? (parts.*part.place).emplace() : parts.codes.emplace_back()) =
        moved_by(view, offset);
    offset += round_up(part.bytes(), kPartAlignment);
  }
  return parts;
}

int64_t matrix_bytes(const Packing& packing) {
  int64_t bytes = 0;
  for (const StoredPart& part : stored_parts(packing)) {
    bytes += round_up(part.bytes(), alignment_for(packing));
  }
  return bytes;
}

std::vector<TensorView> packed_arguments(const Packed& packed) {
  runtime::PackedParts parts = runtime::parts_of(packed);
  for (const auto& part : {parts.scales, parts.zeros, parts.global_scales}) {
    if (part) parts.codes.push_back(*part);
  }
  return std::move(parts.codes);
}

Options packed_options(const Packing& packing, std::string_view name) {
  check_packing(packing);
  const std::string w(name);
  Options options;
  if (packing.format != PackedFormat::Plain) options[w] = "packed";
  const auto set_format = [&](const char* codes, std::string_view scales, int64_t group) {
    options.insert(
        {{w + "_codes", codes}, {w + "_scales", std::string(scales)}, {w + "_group", group}});
  };
  if (packing.format == PackedFormat::Mxfp4) set_format("e2m1", "e8m0", runtime::kMxfp4Group);
  if (packing.format == PackedFormat::Nvfp4) {
    set_format("e2m1", "e4m3", runtime::kNvfp4Group);
    options[w + "_global"] = true;
  }
  if (packing.format == PackedFormat::Int4) {
    set_format("u4", name_of(packing.scale_dtype), packing.group);
    options[w + "_zeros"] = packing.has_zeros;
  }
  return options;
}

}  // namespace isobit
