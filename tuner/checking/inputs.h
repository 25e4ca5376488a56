// Generated inputs. Each value is a hash of a seed and its position, so gigabytes are made in
// parallel, and every machine makes the same ones.
#pragma once

#include <optional>
#include <vector>

#include "isobit/tuning.h"
#include "language/ir.h"
#include "tuner/checking/lengths.h"
#include "tuner/checking/tensors.h"

namespace isobit::tuner {

// Values that real data seldom holds.
enum class Oddities {
  None,
  // Signed zeros and subnormals, but an infinity and a NaN in the second row only: for a tensor
  // that feeds a reduction, where more would leave nothing but NaNs to compare.
  InOneRow,
  Finite,      // The same with no such row: for weights, which reach every result.
  Everywhere,  // Also NaNs, infinities and huge values; indices that repeat or are out of range.
};

struct Recipe {
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  uint64_t seed = 0;
  double deviation = 1;      // Floats are close to normal. Other dtypes are random bits.
  bool is_positive = false;  // The floats' signs are dropped.
  // Makes the values positions below this, distinct along the last axis where there are enough.
  std::optional<int64_t> positions;
  // Once each position is named, the rest are -1: a map from global experts to local ones.
  bool is_partial_map = false;
  // It overrides `positions`. With oddities, each value is up to a quarter less.
  std::optional<Series> series;
  Routing routing = Routing::Uniform;
  Oddities oddities = Oddities::None;
  language::Encoding encoding = language::Encoding::Plain;

  friend bool operator==(const Recipe&, const Recipe&) = default;
};

HostTensor generate(const Recipe& recipe);

// A byte or word of an encoded tensor, from 64 random bits. Those alone would make weights of any
// size, which leaves only infinities to compare, and make every packed run irregular, which is
// slow.
uint64_t encoded_element(language::Encoding encoding, uint64_t random, Oddities oddities);

// 64 random bits for each pair of numbers.
uint64_t random_bits(uint64_t seed, uint64_t counter);

}  // namespace isobit::tuner
