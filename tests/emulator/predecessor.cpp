#include "tests/emulator/predecessor.h"

#include <utility>

namespace isobit::emulator {
namespace {

std::span<uint64_t> words_of(std::span<std::byte> bytes) {
  return {reinterpret_cast<uint64_t*>(bytes.data()), bytes.size() / sizeof(uint64_t)};
}

}  // namespace

Predecessor::Predecessor(std::span<const std::span<std::byte>> allocations,
                         FunctionRef<void()> launch) {
  std::vector<uint64_t> before;
  for (const std::span<std::byte> allocation : allocations) {
    const std::span<uint64_t> words = words_of(allocation);
    before.insert(before.end(), words.begin(), words.end());
  }
  launch();
  const uint64_t* old = before.data();
  for (const std::span<std::byte> allocation : allocations) {
    for (uint64_t& word : words_of(allocation)) {
      if (word != *old) changes_.push_back({&word, *old, word});
      ++old;
    }
  }
}

void Predecessor::include(const Predecessor& earlier) {
  changes_.insert(changes_.end(), earlier.changes_.begin(), earlier.changes_.end());
}

void Predecessor::rewind() {
  std::erase_if(changes_, [](const Change& change) { return *change.word != change.after; });
  for (const Change& change : changes_) *change.word = change.before;
  rewound_ = true;
}

void Predecessor::finish() {
  if (!std::exchange(rewound_, false)) return;
  for (const Change& change : changes_) *change.word = change.after;
}

}  // namespace isobit::emulator
