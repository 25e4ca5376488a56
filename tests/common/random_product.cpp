#include "tests/common/random_product.h"

#include <fmt/format.h>

#include <random>
#include <vector>

namespace isobit::testing {
namespace {

using fmt::format;
using Text = std::string;

// Results are z[t, s, n]. Choices are drawn in separate statements, as C++ doesn't fix the order of
// arguments.
class ProductWriter {
 public:
  explicit ProductWriter(uint64_t seed) : random_(seed) {}

  RandomKernel write() {
    folds_ = one_in(2);
    const Text dtype = folds_ ? pick({"e4m3", "e4m3", "e4m3fnuz", "bf16"})
                              : pick({"bf16", "bf16", "f16", "f16", "e4m3"});
    const Text bindings = format("T={}", up_to(one_in(3) ? 70 : 9));
    const int slots = up_to(3);
    const int columns = size(160);
    const int depth = folds_ ? 128 + size(300) : size(200);
    block_ = one_in(4) ? 256 : 128;
    group_ = pick({"0", "id[t, s]", "id[t, s]", "place[id[t, s]]", "s"});
    row_ = pick({"t, 0", "t, s", "t, s", "place[id[t, 0]], s"});
    transposed_ = one_in(6);

    const Text results = epilogue();
    const Ending ending = finish();
    return {format(R"(kernel random(x: {0}[dyn T, S, K], w: {0}[{1}, {2}], id: index[T, S],
    place: index[{1}], by_row: bf16[T, S, 4], by_column: f32[{1}, 2*N + 8, 4], sizes: u8[N]){3} {{
  let z[t, s, n] = {4}
  {5}
}})",
                   dtype, kRandomGroups, transposed_ ? "K, 2*N + 8" : "2*N + 8, K", ending.outputs,
                   results, ending.statements),
            format("{} S={} N={} K={}", bindings, slots, columns, depth)};
  }

 private:
  struct Ending {
    Text outputs;
    Text statements;
  };

  int up_to(int most) { return static_cast<int>(1 + random_() % most); }
  bool one_in(int count) { return random_() % count == 0; }
  int size(int most) { return one_in(5) ? up_to(most) : 16 * up_to(most / 16); }
  Text pick(std::vector<Text> choices) { return choices[random_() % choices.size()]; }

  Text weights(const Text& column, const Text& k) const {
    return format("w[{}, {}, {}]", group_, transposed_ ? k : column, transposed_ ? column : k);
  }

  Text product(const Text& row, const Text& column) {
    if (!folds_) return format("dot(k < K: x[{}, k], {})", row, weights(column, "k"));
    const Text k = pick({format("{}*b + k", block_), format("k + b*{}", block_),
                         format("(b << {}) + k", block_ == 128 ? 7 : 8)});
    const Text dot =
        format("dot(k < {} where {} < K: x[{}, {}], {})", block_, k, row, k, weights(column, k));
    const Text shared = pick({"1", "8", "32", "128"});
    const Text scale = format("by_column[{}, ({}) / {}, b]", group_, column, shared);
    const Text term = pick({dot, format("{}, by_row[t, s, b] * {}", dot, scale),
                            format("{} * {} + by_row[t, 0, b]", dot, scale),
                            format("max({}, {}), f32(b + t - n)", dot, scale)});
    return format("fold(b < (K + {0} - 1) / {0}: {1})", block_, term);
  }

  Text products() {
    const int form = up_to(6);
    Text first = product(row_, form == 4 ? "2*n" : form == 3 ? "n + 8" : "n");
    if (form <= 3) return first;
    // The last two share their weights, and not their rows.
    const Text second = form == 4   ? product(row_, "2*n + 1")
                        : form == 5 ? product(row_, "N + n")
                                    : product("t, S - 1", "n");
    return format("({} {} {})", first, pick({"*", "-"}), second);
  }

  Text epilogue() {
    const Text sums = products();
    return pick({sums, format("by_row[t, s, 0] * {}", sums),
                 format("{} + by_column[{}, n, 1]", sums, group_),
                 format("if n % 3 == s then by_row[t, s, 1] else {}", sums)});
  }

  Ending finish() {
    const Text out = pick({"bf16", "bf16", "f16", "f32", "e4m3"});
    switch (up_to(6)) {
      case 1:
        return {format(" -> (y: {}[N, T, S])", out), format("y[n, t, s] = {}(z[t, s, n])", out)};
      case 2:
      case 3:
        return {format(" -> (y: {}[T, N])", out),
                format("let part[t, s, n] = bf16(z[t, s, n])\n"
                       "  y[t, n] = {}(sum(s < S where id[t, s] >= 0: part[t, s, n]))",
                       out)};
      case 4:
        return {" -> (y: e4m3[T, S, N], scales: f32[T, S, (N + 127) / 128])",
                R"(let part[t, s, n] = bf16(z[t, s, n])
  let peak[t, s, b] = max(j < 128 where 128*b + j < N: abs(part[t, s, 128*b + j]))
  scales[t, s, b] = peak[t, s, b] / 448.0
  y[t, s, n] = e4m3(part[t, s, n] * (448.0 / peak[t, s, n / 128])))"};
      default:
        return {format(" -> (y: {}[T, S, N])", out), format("y[t, s, n] = {}(z[t, s, n])", out)};
    }
  }

  std::mt19937_64 random_;
  bool folds_ = false;
  bool transposed_ = false;
  int block_ = 0;
  Text group_;
  Text row_;
};

}  // namespace

RandomKernel random_product(uint64_t seed) { return ProductWriter(seed).write(); }

}  // namespace isobit::testing
