// Packed weights: bf16 in 12 bits with no loss, and 4-bit checkpoints. docs/packing.md has the
// formats. A packed layout may change between releases, so keep it in memory only.
// Everything here is thread-safe, and throws isobit::Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "isobit/kernel.h"
#include "isobit/options.h"

namespace isobit {

// Matrices of N outputs by K inputs, as a checkpoint has them. Experts lie along a leading axis.
struct Weights {
  // "lossless", "mxfp4", "nvfp4", "int4", or one that becomes int4: "gptq", "gptq_v2" or "awq".
  std::string format = "lossless";
  TensorView values;  // The bf16 weights, or the codes.
  std::optional<TensorView> scales;
  std::optional<TensorView> zeros;
  std::optional<TensorView> global_scale;
  int64_t group = 0;  // The inputs that share an int4 scale. If it is 0, the shapes tell.
};

// Plain is bf16 that stays as it is.
enum class PackedFormat : uint8_t { Plain, Lossless, Mxfp4, Nvfp4, Int4 };

// How one matrix is packed.
struct Packing {
  PackedFormat format = PackedFormat::Plain;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t group = 0;                // Of int4, as are the next two.
  DType scale_dtype = DType::BF16;  // BF16 or F16.
  bool has_zeros = false;

  friend bool operator==(const Packing&, const Packing&) = default;
};

// `storage` is u8, with the weights' leading axes and then one of matrix_bytes(packing). Each
// matrix starts at a multiple of 16 bytes, unless it is plain, and holds all that belongs to it.
struct Packed {
  Packing packing;
  TensorView storage;
};

// Checks the weights' shapes and dtypes, and reads no data. Where packing bf16 would save nothing,
// the format is Plain.
Packing packing_of(const Weights& weights);

int64_t matrix_bytes(const Packing& packing);

// Compiles all that pack() needs, and tells how much workspace it takes.
size_t pack_workspace_bytes(const Weights& weights, const Packed& into);

// Packs on the stream. Lossless packing first tries every matrix, and waits for that. If one is too
// irregular, it returns false and has written nothing; such weights can be packed as Plain.
[[nodiscard]] bool pack(const Weights& weights, const Packed& into, void* stream = nullptr,
                        Workspace workspace = {});

// The options under which a kernel takes packed weights as its parameter `name`: "w" of `linear`
// and `unpack`, or "w1" and "w2" of `fused_experts`. Any kernel takes lossless weights.
Options packed_options(const Packing& packing, std::string_view name);

// The tensors that a call then passes in that parameter's place.
std::vector<TensorView> packed_arguments(const Packed& packed);

}  // namespace isobit
