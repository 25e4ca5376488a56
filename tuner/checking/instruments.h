// The tuner's own kernels, written in the language: they fingerprint outputs where they lie, empty
// the device's cache and measure its bandwidth.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/loading/pipeline.h"
#include "tuner/checking/tensors.h"

namespace isobit::tuner {

class Instruments {
 public:
  explicit Instruments(runtime::Device& device) : device_(device) {}

  // Hashes of all of a tensor's storage, guards included. With `merge_nans`, all NaNs hash alike.
  std::vector<int64_t> fingerprint(const DeviceTensor& tensor, bool merge_nans);

  // Reads enough to push everything else out of the last-level cache, and leaves no dirty line.
  void evict_cache();

  // The device's rating. If it has none, the better of a read's and a copy's, measured once.
  double bytes_per_microsecond();

 private:
  const runtime::Pipeline& pipeline(std::string_view name, DType dtype);
  // Runs a kernel over `bytes` of memory, seen as rows of that dtype.
  void run(const runtime::Pipeline& kernel, std::byte* from, std::byte* to, int64_t bytes,
           runtime::Stream stream) const;
  double best_microseconds(std::string_view name, const runtime::Buffer& memory, int64_t bytes);

  runtime::Device& device_;
  std::map<std::pair<std::string_view, DType>, runtime::Pipeline> pipelines_;
  std::optional<runtime::Buffer> hashes_;
  std::optional<runtime::Buffer> ballast_;
  std::optional<double> bandwidth_;
};

}  // namespace isobit::tuner
