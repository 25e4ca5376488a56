#include "runtime/calls/aliasing.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "support/arithmetic.h"

namespace isobit::runtime {
namespace {

constexpr int64_t kMaxSpanBytes = int64_t{1} << 56;
constexpr int kSearchBudget = 1 << 16;

bool is_empty(const TensorView& view) { return std::ranges::count(view.sizes(), 0) > 0; }

// The multiples 0, step, ..., last * step.
struct Progression {
  int64_t step;
  int64_t last;
};

// The numbers that take one term from each of some progressions.
class Sums {
 public:
  void add(Progression term) {
    if (term.step > 0 && term.last > 0) terms_[count_++] = term;
  }

  // The offset of each of its bytes from the lowest.
  void add(const TensorView& view) {
    add({1, size_of(view.dtype) - 1});
    for (int axis = 0; axis < view.rank; ++axis) {
      if (view.shape[axis] < 2) continue;
      add({std::abs(view.strides[axis]) * size_of(view.dtype), view.shape[axis] - 1});
    }
  }

  // Whether each step is larger than all that the smaller ones can reach.
  bool is_nested() {
    sort();
    int64_t reach = 0;
    for (int i = 0; i < count_; ++i) {
      if (terms_[i].step <= reach) return false;
      reach += terms_[i].step * terms_[i].last;
    }
    return true;
  }

  bool may_contain(int64_t sum) {
    sort();
    merge();
    return search(count_, sum);
  }

 private:
  void sort() {
    std::ranges::sort(terms_.begin(), terms_.begin() + count_, {}, &Progression::step);
  }

  // A progression that fills the gaps of a coarser one makes a single one with it.
  void merge() {
    int kept = 0;
    for (int i = 0; i < count_; ++i) {
      const Progression coarse = terms_[i];
      Progression* fine = kept > 0 ? &terms_[kept - 1] : nullptr;
      if (fine && coarse.step % fine->step == 0 && coarse.step / fine->step <= fine->last + 1) {
        fine->last += coarse.last * (coarse.step / fine->step);
      } else {
        terms_[kept++] = coarse;
      }
    }
    count_ = kept;
  }

  // Tries each value of the coarsest of the first `count` terms that the others could complete.
  bool search(int count, int64_t sum) {
    if (count == 0) return sum == 0;
    const Progression top = terms_[count - 1];
    int64_t reach = 0;
    int64_t divisor = top.step;
    for (int i = 0; i < count - 1; ++i) {
      reach += terms_[i].step * terms_[i].last;
      divisor = std::gcd(divisor, terms_[i].step);
    }
    if (sum % divisor != 0) return false;
    const int64_t last = std::min(top.last, sum / top.step);
    for (int64_t n = ceil_div(std::max<int64_t>(sum - reach, 0), top.step); n <= last; ++n) {
      if (--budget_ < 0 || search(count - 1, sum - n * top.step)) return true;
    }
    return false;
  }

  std::array<Progression, 2 * (kMaxRank + 1)> terms_;
  int count_ = 0;
  int budget_ = kSearchBudget;
};

}  // namespace

std::optional<Footprint> footprint_of(const TensorView& view) {
  if (is_empty(view)) return Footprint{};
  Footprint footprint{0, size_of(view.dtype)};
  for (int axis = 0; axis < view.rank; ++axis) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(view.shape[axis] - 1, view.strides[axis], &reach) ||
        reach > kMaxSpanBytes || reach < -kMaxSpanBytes) {
      return std::nullopt;
    }
    (reach < 0 ? footprint.begin : footprint.end) += reach * size_of(view.dtype);
    if (footprint.bytes() > kMaxSpanBytes) return std::nullopt;
  }
  return footprint;
}

bool overlaps(const TensorView& a, const TensorView& b) {
  if (is_empty(a) || is_empty(b)) return false;
  // A view's offsets are the same counted up from its lowest byte and down from its highest. So a
  // byte is shared if an offset of a and one of b add up to this distance.
  const int64_t distance = reinterpret_cast<intptr_t>(b.data) + footprint_of(b)->end - 1 -
                           (reinterpret_cast<intptr_t>(a.data) + footprint_of(a)->begin);
  Sums sums;
  sums.add(a);
  sums.add(b);
  return distance >= 0 && sums.may_contain(distance);
}

bool may_overlap_itself(const TensorView& view) {
  if (is_empty(view)) return false;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] == 0) return true;
  }
  Sums sums;
  sums.add(view);
  return !sums.is_nested();
}

}  // namespace isobit::runtime
