// A thread-safe map whose values are slow to make. Each is made once, and making one doesn't hold
// up the others.
#pragma once

#include <map>
#include <mutex>
#include <optional>

namespace isobit {

template <typename Key, typename Value>
class OnceMap {
 public:
  // The reference lasts as long as the map. If make() throws, the next caller tries again.
  template <typename Make>
  Value& get(const Key& key, const Make& make) {
    Slot& slot = find_slot(key);
    const std::lock_guard lock(slot.mutex);
    if (!slot.value) slot.value.emplace(make());
    return *slot.value;
  }

 private:
  struct Slot {
    std::mutex mutex;
    std::optional<Value> value;
  };

  Slot& find_slot(const Key& key) {
    const std::lock_guard lock(mutex_);
    return slots_[key];
  }

  std::mutex mutex_;
  std::map<Key, Slot> slots_;
};

}  // namespace isobit
