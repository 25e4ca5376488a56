#include "language/inequalities.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "language/fold.h"

namespace isobit::language {
namespace {

// For each set of coefficients, the least constant: the strongest inequality.
using System = std::map<std::map<int, int64_t>, int64_t>;

// Dividing by the common factor and rounding the constant down uses that the unknowns are whole.
void insert(System& system, Affine form) {
  int64_t factor = 0;
  for (const auto& entry : form.coefficients) factor = std::gcd(factor, entry.second);
  if (factor > 1) {
    for (auto& entry : form.coefficients) entry.second /= factor;
    form.constant = apply_integer(Op::Div, form.constant, factor);
  }
  int64_t& constant = system.try_emplace(std::move(form.coefficients), form.constant).first->second;
  constant = std::min(constant, form.constant);
}

// The inequalities that bound one unknown from one side.
struct Side {
  int64_t count = 0;
  bool scaled = false;  // One has a coefficient other than 1 or -1.
};

// Eliminating an unknown that is scaled on both sides forgets that it is whole, so those go last.
// Among the rest, the one that makes the fewest inequalities.
std::optional<int> best_to_eliminate(const System& system) {
  std::map<int, std::array<Side, 2>> sides;
  for (const auto& [coefficients, constant] : system) {
    for (const auto& [unknown, coefficient] : coefficients) {
      Side& side = sides[unknown][coefficient > 0 ? 0 : 1];
      ++side.count;
      side.scaled |= std::abs(coefficient) != 1;
    }
  }
  const auto best = std::ranges::min_element(sides, {}, [](const auto& entry) {
    const auto& [lower, upper] = entry.second;
    return std::pair(lower.scaled && upper.scaled, lower.count * upper.count);
  });
  return best == sides.end() ? std::nullopt : std::optional(best->first);
}

void eliminate(System& system, int unknown, int64_t& budget) {
  std::vector<Affine> lower;
  std::vector<Affine> upper;
  std::erase_if(system, [&](const auto& entry) {
    const auto found = entry.first.find(unknown);
    if (found == entry.first.end()) return false;
    (found->second > 0 ? lower : upper).push_back({entry.first, entry.second});
    return true;
  });
  for (const Affine& low : lower) {
    for (const Affine& high : upper) {
      budget -= static_cast<int64_t>(low.coefficients.size() + high.coefficients.size());
      if (budget < 0) return;
      // Leaving out one that overflows only weakens the system.
      auto sum = combine(-high.coefficients.at(unknown), low, low.coefficients.at(unknown), high);
      if (sum) insert(system, std::move(*sum));
    }
  }
}

// total += factor * value. The least int64_t counts as an overflow, since it can't be negated.
bool accumulate(int64_t& total, int64_t factor, int64_t value) {
  return !__builtin_mul_overflow(factor, value, &value) &&
         !__builtin_add_overflow(total, value, &total) &&
         total != std::numeric_limits<int64_t>::min();
}

}  // namespace

std::optional<Affine> combine(int64_t a, const Affine& x, int64_t b, const Affine& y) {
  Affine sum;
  for (const auto& [factor, form] : {std::pair(a, &x), std::pair(b, &y)}) {
    if (!accumulate(sum.constant, factor, form->constant)) return std::nullopt;
    for (const auto& [unknown, coefficient] : form->coefficients) {
      if (!accumulate(sum.coefficients[unknown], factor, coefficient)) return std::nullopt;
    }
  }
  std::erase_if(sum.coefficients, [](const auto& entry) { return entry.second == 0; });
  return sum;
}

bool is_infeasible(const std::vector<Affine>& forms, int64_t& budget) {
  System system;
  for (const Affine& form : forms) insert(system, form);
  while (true) {
    const auto trivial = system.find({});
    if (trivial != system.end() && trivial->second < 0) return true;
    budget -= static_cast<int64_t>(system.size()) + 1;
    const auto unknown = best_to_eliminate(system);
    if (!unknown || budget < 0) return false;
    eliminate(system, *unknown, budget);
  }
}

}  // namespace isobit::language
