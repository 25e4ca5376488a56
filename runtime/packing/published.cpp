#include "runtime/packing/published.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>

#include "language/sizes.h"
#include "runtime/packing/layout.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace isobit::runtime {
namespace {

struct PublishedFormat {
  std::string_view name;
  PackedFormat packed;
  bool is_transposed = false;  // Its tensors have the inputs on their first axis.
};

constexpr std::array<PublishedFormat, 7> kPublishedFormats{{{"lossless", PackedFormat::Lossless},
                                                            {"mxfp4", PackedFormat::Mxfp4},
                                                            {"nvfp4", PackedFormat::Nvfp4},
                                                            {"int4", PackedFormat::Int4},
                                                            {"gptq", PackedFormat::Int4, true},
                                                            {"gptq_v2", PackedFormat::Int4, true},
                                                            {"awq", PackedFormat::Int4, true}}};
constexpr int64_t kGptqZeroOffset = 0x11111111;
constexpr int64_t kPerWord = 8;

const PublishedFormat& published_format(std::string_view name) {
  const auto* found = std::ranges::find(kPublishedFormats, name, &PublishedFormat::name);
  if (found != kPublishedFormats.end()) return *found;
  fail(ErrorKind::Argument,
       "pack: format is '{}', but must be lossless, mxfp4, nvfp4, int4, gptq, gptq_v2 or awq",
       name);
}

std::string tensor_text(std::string_view name, const TensorView& view) {
  return fmt::format("{} is {}{}", name, name_of(view.dtype), language::shape_text(view.sizes()));
}

void require_dtype(std::string_view name, const TensorView& view, bool holds,
                   std::string_view wanted) {
  if (holds) return;
  fail(ErrorKind::Argument, "pack: dtype mismatch: {}, but must be {}", tensor_text(name, view),
       wanted);
}

TensorView retyped(TensorView view, DType dtype) {
  view.dtype = dtype;
  return view;
}

// The one power of two that cuts the columns into this many groups, or else an even cut.
std::optional<int64_t> group_that_makes(int64_t columns, int64_t groups) {
  if (groups < 1) return columns == 0 ? std::optional(kPerWord) : std::nullopt;
  const auto power = static_cast<int64_t>(std::bit_ceil<uint64_t>(ceil_div(columns, groups)));
  if (power >= kPerWord && ceil_div(columns, power) == groups) return power;
  if (columns > 0 && columns % (groups * kPerWord) == 0) return columns / groups;
  return std::nullopt;
}

class FourBitReader {
 public:
  FourBitReader(const Weights& weights, const PublishedFormat& format)
      : weights_(weights), format_(format), result_{.packing = {format.packed}} {}

  Published read() {
    if (!weights_.scales) fail(ErrorKind::Argument, "pack: {} needs scales", format_.name);
    read_codes();
    read_scales(*weights_.scales);
    if (weights_.zeros) read_zeros(*weights_.zeros);
    if (format_.name == "awq" && !weights_.zeros)
      fail(ErrorKind::Argument, "pack: awq needs zeros");
    if (format_.packed == PackedFormat::Nvfp4) read_global_scale();
    return std::move(result_);
  }

 private:
  // As [E, outputs, inputs].
  TensorView by_outputs(TensorView view) const {
    if (view.rank == 2) {
      view.shape = {1, view.shape[0], view.shape[1]};
      view.strides = {0, view.strides[0], view.strides[1]};
      view.rank = 3;
    }
    if (!format_.is_transposed) return view;
    std::swap(view.shape[1], view.shape[2]);
    std::swap(view.strides[1], view.strides[2]);
    return view;
  }

  TensorView shaped(std::string_view name, const TensorView& view, int64_t rows, int64_t columns,
                    std::string_view remark = {}) const {
    std::vector<int64_t> shape = result_.leading;
    if (format_.is_transposed) std::swap(rows, columns);
    shape.insert(shape.end(), {rows, columns});
    if (std::ranges::equal(view.sizes(), shape)) return by_outputs(view);
    fail(ErrorKind::Argument, "pack: {} shape mismatch: it is {}, but must be {}{} as {}", name,
         language::shape_text(view.sizes()), language::shape_text(shape), remark,
         tensor_text("codes", weights_.values));
  }

  void read_codes() {
    TensorView codes = weights_.values;
    const bool is_int4 = format_.packed == PackedFormat::Int4;
    const bool in_words = codes.dtype == DType::I32;
    const bool in_bytes = codes.dtype == DType::U8 || (codes.dtype == DType::I8 && !is_int4);
    if (format_.is_transposed) require_dtype("codes", codes, in_words, "i32");
    if (is_int4) require_dtype("codes", codes, in_words || in_bytes, "i32 or u8");
    if (!is_int4) require_dtype("codes", codes, in_bytes, "u8, with two codes in each byte");
    // gpt-oss gives each group's 16 bytes an axis of their own.
    const int last = codes.rank - 1;
    if (format_.packed == PackedFormat::Mxfp4 && last > 1 && last == weights_.scales->rank &&
        codes.shape[last] == kMxfp4Group / 2) {
      if (codes.shape[last - 1] > 1 && codes.strides[last - 1] != 16 * codes.strides[last]) {
        fail(ErrorKind::Argument, "pack: the blocks of each row of codes must follow one another");
      }
      codes.shape[last - 1] *= codes.shape[last];
      codes.strides[last - 1] = codes.strides[last];
      codes.rank = last;
    }
    if (codes.rank != 2 && codes.rank != 3) {
      fail(ErrorKind::Argument, "pack: {}, but must be 2D, or 3D with experts first",
           tensor_text("codes", codes));
    }
    if (codes.rank == 3) result_.leading = {codes.shape[0]};
    codes = by_outputs(retyped(codes, in_words ? DType::I32 : DType::U8));
    const bool is_awq = format_.name == "awq";
    result_.packing.rows = codes.shape[1] * (is_awq ? kPerWord : 1);
    result_.packing.columns = codes.shape[2] * (is_awq ? 1 : in_words ? kPerWord : 2);
    if (result_.packing.columns % 2 != 0) {
      fail(ErrorKind::Argument, "pack: {}, but must have an even number of inputs",
           tensor_text("codes", weights_.values));
    }
    result_.values = {codes, {{"across_rows", is_awq}, {"evens_first", is_awq}}};
  }

  int64_t int4_group(const TensorView& scales) const {
    const int64_t columns = result_.packing.columns;
    if (weights_.group < 0) {
      fail(ErrorKind::Argument, "pack: the group is {}, but must be positive", weights_.group);
    }
    const int axis = scales.rank - (format_.is_transposed ? 2 : 1);
    // Where no group fits, the usual one gives the error its shape.
    const int64_t group = weights_.group > 0 ? weights_.group
                          : axis < 0 ? 128
                                     : group_that_makes(columns, scales.shape[axis]).value_or(128);
    // All the groups that hold a whole row share a kernel.
    const auto whole_row = std::bit_ceil<uint64_t>(std::max(columns, kMxfp4Group));
    return group >= columns ? static_cast<int64_t>(whole_row) : group;
  }

  void read_scales(TensorView scales) {
    Packing& packing = result_.packing;
    int64_t group = kMxfp4Group;
    if (packing.format == PackedFormat::Mxfp4) {
      require_dtype("scales", scales, scales.dtype == DType::U8, "u8 or e8m0");
    } else if (packing.format == PackedFormat::Nvfp4) {
      require_dtype("scales", scales, scales.dtype == DType::E4M3, "e4m3");
      group = kNvfp4Group;
    } else {
      const bool is_half = scales.dtype == DType::BF16 || scales.dtype == DType::F16;
      require_dtype("scales", scales, is_half, "bf16 or f16");
      group = packing.group = int4_group(scales);
      packing.scale_dtype = scales.dtype;
    }
    if (weights_.group != 0 && packing.format != PackedFormat::Int4 && weights_.group != group) {
      fail(ErrorKind::Argument, "pack: the group is {}, but that of {} is {}", weights_.group,
           format_.name, group);
    }
    result_.scales = shaped("scales", scales, packing.rows, ceil_div(packing.columns, group),
                            fmt::format(", for groups of {},", group));
  }

  void read_zeros(const TensorView& zeros) {
    const bool in_words = zeros.dtype == DType::I32;
    if (format_.is_transposed) require_dtype("zeros", zeros, in_words, "i32");
    require_dtype("zeros", zeros, in_words || zeros.dtype == DType::U8, "i32 or u8");
    const int64_t rows = ceil_div(result_.packing.rows, in_words ? kPerWord : 1);
    result_.packing.has_zeros = true;
    result_.zeros = {shaped("zeros", zeros, rows, result_.scales->shape[2]),
                     {{"across_rows", true},
                      {"evens_first", format_.name == "awq"},
                      {"offset", format_.name == "gptq" ? kGptqZeroOffset : 0},
                      {"pairs", false}}};
  }

  void read_global_scale() {
    if (!weights_.global_scale) fail(ErrorKind::Argument, "pack: nvfp4 needs a global_scale");
    const TensorView& given = *weights_.global_scale;
    require_dtype("global_scale", given, given.dtype == DType::F32, "f32");
    const int64_t experts = result_.values.view.shape[0];
    const int64_t rows = result_.packing.rows;
    const auto leading = static_cast<int>(result_.leading.size());
    const bool is_one = given.elements() == 1 && given.rank <= leading + 1;
    const bool has_runs = !is_one && given.rank == leading + 1;
    const int64_t runs = has_runs ? given.shape[leading] : 1;
    const bool has_experts = leading == 0 || (given.rank > 0 && given.shape[0] == experts);
    if (!is_one && (given.rank > leading + 1 || !has_experts || runs < 1 || rows % runs != 0)) {
      fail(ErrorKind::Argument,
           "pack: global_scale shape mismatch: it is {}, but must be {}, or have one more axis "
           "whose size divides the {} rows, as {}",
           language::shape_text(given.sizes()), language::shape_text(result_.leading), rows,
           tensor_text("codes", weights_.values));
    }
    TensorView view = given;
    view.rank = 3;
    view.shape = {experts, runs, rows / runs};
    view.strides = {leading == 1 && !is_one ? given.strides[0] : 0,
                    has_runs ? given.strides[leading] : 0, 0};
    result_.global_scales = view;
  }

  const Weights& weights_;
  const PublishedFormat& format_;
  Published result_;
};

Published read_lossless(const TensorView& weights) {
  require_dtype("w", weights, weights.dtype == DType::BF16,
                "bf16, unless a format names its 4-bit codes");
  const int leading = weights.rank - 2;
  if (leading < 0) {
    fail(ErrorKind::Argument, "pack: {}, but must have 2 axes or more", tensor_text("w", weights));
  }
  const Packing plain{PackedFormat::Plain, weights.shape[leading], weights.shape[leading + 1]};
  const Packing lossless{PackedFormat::Lossless, plain.rows, plain.columns};
  return {matrix_bytes(lossless) < matrix_bytes(plain) ? lossless : plain,
          {weights.shape.begin(), weights.shape.begin() + leading},
          {weights}};
}

}  // namespace

Published read_published(const Weights& weights) {
  const PublishedFormat& format = published_format(weights.format);
  const auto check = [&](std::string_view name, const std::optional<TensorView>& view,
                         bool is_wanted) {
    if (!view) return;
    if (!is_wanted) fail(ErrorKind::Argument, "pack: the format {} has no {}", format.name, name);
    if (view->rank < 0 || view->rank > kMaxRank) {
      fail(ErrorKind::Argument, "pack: {} has {} axes; the most is {}", name, view->rank, kMaxRank);
    }
    language::check_shape("pack", name, view->sizes());
  };
  const bool is_lossless = format.packed == PackedFormat::Lossless;
  check(is_lossless ? "w" : "codes", weights.values, true);
  check("scales", weights.scales, !is_lossless);
  check("zeros", weights.zeros, format.packed == PackedFormat::Int4);
  check("global_scale", weights.global_scale, format.packed == PackedFormat::Nvfp4);
  if (!is_lossless) return FourBitReader(weights, format).read();
  if (weights.group != 0) fail(ErrorKind::Argument, "pack: the format lossless has no group");
  return read_lossless(weights.values);
}

Weights published_layout(const std::string& format, int64_t experts, const Packing& packing,
                         int64_t global_scales) {
  const PublishedFormat& published = published_format(format);
  const auto matrices = [&](DType dtype, int64_t rows, int64_t columns) {
    if (published.is_transposed) std::swap(rows, columns);
    return TensorView::compact(nullptr, dtype, std::array{experts, rows, columns});
  };
  const int64_t n = packing.rows;
  const int64_t k = packing.columns;
  if (published.packed == PackedFormat::Lossless) return {format, matrices(DType::BF16, n, k)};
  Weights weights{format, matrices(DType::U8, n, ceil_div(k, 2))};
  if (published.packed == PackedFormat::Mxfp4) {
    weights.scales = matrices(DType::U8, n, ceil_div(k, kMxfp4Group));
  } else if (published.packed == PackedFormat::Nvfp4) {
    weights.scales = matrices(DType::E4M3, n, ceil_div(k, kNvfp4Group));
    weights.global_scale =
        TensorView::compact(nullptr, DType::F32, std::array{experts, global_scales});
  } else {
    weights.group = packing.group > 0 ? packing.group : k;
    const int64_t groups = ceil_div(k, weights.group);
    const int64_t row_words = ceil_div(n, kPerWord);
    weights.values = format == "awq" ? matrices(DType::I32, row_words, k)
                                     : matrices(DType::I32, n, ceil_div(k, kPerWord));
    weights.scales = matrices(packing.scale_dtype, n, groups);
    if (packing.has_zeros) weights.zeros = matrices(DType::I32, row_words, groups);
  }
  return weights;
}

}  // namespace isobit::runtime

isobit::Packing isobit::packing_of(const Weights& weights) {
  return runtime::read_published(weights).packing;
}
