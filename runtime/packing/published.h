// The tensors of each format as its makers publish them, checked, and seen in one way.
#pragma once

#include <optional>

#include "isobit/pack.h"

namespace isobit::runtime {

// Numbers of 4 bits with one row for each output: in bytes, or in words for `split_words`.
struct Nibbles {
  TensorView view;
  Options options;  // Those of `split_words`.
};

// With 4-bit formats, every view has an axis of experts, then one of outputs.
struct Published {
  Packing packing;
  std::vector<int64_t> leading;  // The axes before the matrices, as they were given.
  Nibbles values;
  std::optional<TensorView> scales;
  std::optional<Nibbles> zeros;
  std::optional<TensorView> global_scales;  // [E, P, N / P], for P runs of rows.
};

Published read_published(const Weights& weights);

// Views with no data of compact weights of these sizes, as `format` has them.
Weights published_layout(const std::string& format, int64_t experts, const Packing& packing,
                         int64_t global_scales);

}  // namespace isobit::runtime
