#include "tuner/checking/checker.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "reference/reference.h"
#include "support/float16.h"
#include "support/hash.h"
#include "support/thread_pool.h"

namespace isobit::tuner {
namespace {

// Smaller outputs are cheaper to fetch than to fingerprint.
constexpr int64_t kFingerprintFromBytes = 1 << 20;

// The first two rows, the last, and one from each of as many even stretches as `share` allows.
std::set<int64_t> sample_rows(int64_t rows, double share) {
  std::set<int64_t> sample;
  if (rows == 0) return sample;
  sample = {0, std::min<int64_t>(1, rows - 1), rows - 1};
  const auto count = static_cast<int64_t>(std::ceil(std::min(share, 1.0) * rows));
  const int64_t stretch = rows / std::max<int64_t>(count, 1);
  for (int64_t first = 0; first + stretch <= rows; first += stretch) {
    sample.insert(first + static_cast<int64_t>(random_bits(0, first) % stretch));
  }
  return sample;
}

template <typename Word>
void merge_nans_as(std::span<std::byte> bytes, DType dtype) {
  const auto infinity = static_cast<Word>(double_to_bits(HUGE_VAL, dtype));
  constexpr Word kMagnitude = static_cast<Word>(-1) >> 1;
  Word* words = reinterpret_cast<Word*>(bytes.data());
  parallel_for(std::ssize(bytes) / sizeof(Word), 1 << 18, [=](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      if ((words[i] & kMagnitude) > infinity) words[i] = kMagnitude;
    }
  });
}

void merge_nans(std::span<std::byte> bytes, DType dtype) {
  if (size_of(dtype) == 2) merge_nans_as<uint16_t>(bytes, dtype);
  if (size_of(dtype) == 4) merge_nans_as<uint32_t>(bytes, dtype);
}

bool are_equal(std::span<const std::byte> left, std::span<const std::byte> right) {
  return std::memcmp(left.data(), right.data(), left.size()) == 0;
}

int64_t differing_bits(std::span<const std::byte> left, std::span<const std::byte> right) {
  int64_t bits = 0;
  for (size_t i = 0; i < left.size(); ++i) {
    bits += std::popcount(std::to_integer<unsigned>(left[i] ^ right[i]));
  }
  return bits;
}

// "y[3, 17] is 0x3f80 (1), but the reference has 0x3f81 (1.0078125)"
std::string first_difference(std::string_view name, const HostTensor& actual,
                             const HostTensor& expected, int64_t row) {
  const TensorView& view = actual.view();
  const std::byte* differing = &*std::ranges::mismatch(actual.row(row), expected.row(row)).in1;
  const int64_t element = (differing - actual.bytes().data()) / size_of(view.dtype);
  std::string position;
  for (int axis = 0; axis < view.rank; ++axis) {
    position +=
        fmt::format("{}{}", axis == 0 ? "" : ", ", element / view.strides[axis] % view.shape[axis]);
  }
  const auto text = [&](const HostTensor& tensor) {
    const uint64_t bits = load_bits(&tensor.bytes()[element * size_of(view.dtype)], view.dtype);
    return fmt::format("{:#x} ({:.9g})", bits, bits_to_double(bits, view.dtype));
  };
  return fmt::format("{}[{}] is {}, but the reference has {}", name, position, text(actual),
                     text(expected));
}

bool is_scattered_to(const language::Program& program, size_t tensor) {
  return std::ranges::any_of(program.stores, [&](const language::Store& store) {
    return store.tensor == tensor && language::is_scatter(program, store);
  });
}

}  // namespace

Checker::Checker(const Fixture& fixture, Instruments& instruments, double evaluations)
    : fixture_(fixture), instruments_(instruments) {
  const double share = evaluations / std::max(fixture.work().evaluations, 1.0);
  for (size_t i = 0; i < fixture.outputs().size(); ++i) {
    if (!fixture.outputs()[i]) continue;
    const TensorView& view = fixture.arguments()[i];
    const bool is_whole = is_scattered_to(fixture.subject().specialization.program, i);
    outputs_.push_back({i,
                        fixture.uses()[i].is_computed && class_of(view.dtype) == DTypeClass::Float,
                        sample_rows(view.rank == 0 ? 1 : view.shape[0], is_whole ? 1 : share)});
  }
  compute_reference();
}

void Checker::compute_reference() {
  const Subject& subject = fixture_.subject();
  std::vector<TensorView> views;
  for (const auto& input : fixture_.inputs()) {
    views.push_back(input ? input->values.view() : TensorView{});
  }
  reference::Options options{.unit = subject.specialization.problem.target.unit};
  options.rows.resize(views.size());
  expected_.clear();
  for (const Output& output : outputs_) {
    const auto& first_values = fixture_.inputs()[output.parameter];
    const HostTensor& tensor = expected_.emplace_back(
        first_values ? first_values->values.clone() : HostTensor(subject.views[output.parameter]));
    views[output.parameter] = tensor.view();
    if (std::ssize(output.rows) < tensor.rows()) {
      options.rows[output.parameter].emplace(output.rows.begin(), output.rows.end());
    }
  }
  reference::interpret(subject.specialization.program, views, subject.dyn, options);
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (!outputs_[i].merges_nans) continue;
    for (const int64_t row : outputs_[i].rows) {
      merge_nans(expected_[i].row(row), expected_[i].view().dtype);
    }
  }
}

Checker::Spoilage Checker::spoilage() const {
  // Enough to tell a share by.
  constexpr int64_t kMostInRow = 4096;
  Spoilage spoilage;
  std::optional<double> least;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const DType dtype = expected_[i].view().dtype;
    double spoilt = 0;
    double seen = 0;
    for (const int64_t row : outputs_[i].rows) {
      const std::span<const std::byte> bytes = expected_[i].row(row);
      const int64_t count = std::ssize(bytes) / size_of(dtype);
      for (int64_t at = 0; at < count; at += count / kMostInRow | 1, ++seen) {
        spoilt += outputs_[i].merges_nans &&
                  !std::isfinite(load_double(&bytes[at * size_of(dtype)], dtype));
      }
    }
    if (seen == 0) continue;
    least = std::min(least.value_or(1), spoilt / seen);
    if (spoilt / seen <= spoilage.worst) continue;
    spoilage.worst = spoilt / seen;
    spoilage.output = fixture_.subject().specialization.program.tensors[outputs_[i].parameter].name;
  }
  spoilage.least = least.value_or(0);
  return spoilage;
}

std::vector<int64_t> Checker::fingerprint() const {
  int64_t bytes = 0;
  for (const HostTensor& tensor : expected_) bytes += value_bytes(tensor.view());
  std::vector<int64_t> all;
  if (bytes < kFingerprintFromBytes) return all;
  for (const Output& output : outputs_) {
    const auto hashes =
        instruments_.fingerprint(*fixture_.outputs()[output.parameter], output.merges_nans);
    all.insert(all.end(), hashes.begin(), hashes.end());
  }
  return all;
}

Checker::Values Checker::download_outputs() const {
  Values values;
  for (const Output& output : outputs_) {
    const TensorView& view = fixture_.arguments()[output.parameter];
    values.push_back(download(fixture_.device(), view));
    if (output.merges_nans) merge_nans(values.back().bytes(), view.dtype);
  }
  return values;
}

bool Checker::sample_disagreements(const Values& actual) {
  bool disagrees = false;
  for (size_t i = 0; i < accepted_.size(); ++i) {
    for (int64_t row = 0; row < actual[i].rows(); ++row) {
      if (are_equal(actual[i].row(row), accepted_[i].row(row))) continue;
      outputs_[i].rows.insert(row);
      disagrees = true;
      break;
    }
  }
  return disagrees;
}

Verdict Checker::compare(const Values& actual) const {
  Verdict verdict;
  int64_t wrong_rows = 0;
  int64_t rows = 0;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const auto& tensor = fixture_.subject().specialization.program.tensors[outputs_[i].parameter];
    rows += std::ssize(outputs_[i].rows);
    for (const int64_t row : outputs_[i].rows) {
      if (are_equal(actual[i].row(row), expected_[i].row(row))) continue;
      verdict.bits_differing += differing_bits(actual[i].row(row), expected_[i].row(row));
      if (wrong_rows++ == 0) {
        verdict.fault = first_difference(tensor.name, actual[i], expected_[i], row);
      }
    }
  }
  if (wrong_rows > 0) {
    verdict.fault += fmt::format("; differing bits: {}, in {} of the {} rows compared",
                                 verdict.bits_differing, wrong_rows, rows);
  }
  return verdict;
}

Verdict Checker::judge() {
  std::vector<int64_t> hashes = fingerprint();
  if (!hashes.empty() && hashes == accepted_fingerprint_) return {};
  for (const Output& output : outputs_) {
    if (fixture_.is_output_intact(output.parameter)) continue;
    return {fmt::format("it wrote outside the elements of {}",
                        fixture_.subject().specialization.program.tensors[output.parameter].name)};
  }
  Values actual = download_outputs();
  Verdict verdict = compare(actual);
  if (!verdict.fault.empty()) return verdict;
  if (sample_disagreements(actual)) {
    compute_reference();
    verdict = compare(actual);
    if (!verdict.fault.empty()) return verdict;
    verdict = compare(accepted_);
    verdict.blames_earlier = true;
  }
  accepted_ = std::move(actual);
  accepted_fingerprint_ = std::move(hashes);
  return verdict;
}

void Checker::report(Result& result) const {
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const int64_t rows = std::ssize(outputs_[i].rows);
    result.rows += expected_[i].rows();
    result.rows_compared += rows;
    if (rows > 0) result.bits_compared += 8 * rows * std::ssize(expected_[i].row(0));
  }
  std::string hashes;
  for (const HostTensor& tensor : accepted_) {
    hashes += hash_bytes({static_cast<const char*>(tensor.view().data), tensor.bytes().size()});
  }
  if (!accepted_.empty()) result.output_hash = hash_bytes(hashes);
}

}  // namespace isobit::tuner
