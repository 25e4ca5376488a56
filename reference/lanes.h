// The values that one node takes at a row of points. The interpreter works a row at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <span>

namespace isobit::reference {

// An Int, a Bool as 0 or 1, or the zero-extended bits of a Float or an Element.
using Word = int64_t;

constexpr float as_float(Word word) { return std::bit_cast<float>(static_cast<uint32_t>(word)); }
constexpr Word as_word(float value) { return std::bit_cast<uint32_t>(value); }

inline constexpr int kMaxLanes = 1024;

// A row of size 1 is uniform: it stands for the same value in any number of lanes. Copies share
// their words, so only the maker of a row may write to it.
class Lanes {
 public:
  explicit Lanes(Word uniform = 0) : uniform_(uniform) {}

  static Lanes unset(int size) {
    Lanes lanes;
    lanes.size_ = size;
    if (size > 1) lanes.words_ = std::make_shared_for_overwrite<Word[]>(size);
    return lanes;
  }

  // The next row of the sequence first, first + 1, ..., end - 1.
  static Lanes counting(int64_t first, int64_t end) {
    Lanes lanes = unset(static_cast<int>(std::min<int64_t>(end - first, kMaxLanes)));
    for (Word& word : lanes) word = first++;
    return lanes;
  }

  int size() const { return size_; }
  Word operator[](int lane) const { return size_ == 1 ? uniform_ : words_[lane]; }

  Word* begin() { return size_ == 1 ? &uniform_ : words_.get(); }
  Word* end() { return begin() + size_; }
  const Word* begin() const { return size_ == 1 ? &uniform_ : words_.get(); }
  const Word* end() const { return begin() + size_; }

  // Of a row of Bools.
  bool none() const { return std::find(begin(), end(), 1) == end(); }
  bool all() const { return std::find(begin(), end(), 0) == end(); }

 private:
  Word uniform_;
  int size_ = 1;
  std::shared_ptr<Word[]> words_;
};

// The size of a row that is computed from these.
inline int common_size(std::span<const Lanes> rows) {
  int size = 1;
  for (const Lanes& row : rows) size = std::max(size, row.size());
  return size;
}

}  // namespace isobit::reference
