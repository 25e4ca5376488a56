// cp.async and TMA. A copy may land at any time until it is waited for, so its target turns to
// poison when it starts, and gets the data at the last moment.
#include "tests/emulator/copies.h"

#include <cstring>

#include "support/error.h"
#include "tests/emulator/barriers.h"
#include "tests/emulator/calls.h"
#include "tests/emulator/cluster.h"
#include "tests/emulator/memory.h"

namespace isobit::emulator {
namespace {

constexpr int kLineBytes = 128;

void land_copies(Thread& thread, size_t count) {
  thread.copies.end_first(
      count, [](const Copy& copy) { std::memcpy(copy.to, copy.data.data(), copy.size); });
}

// The box at `corner`, innermost axis first, with zeros where it lies outside the tensor.
std::vector<std::byte> read_box(const codegen::ResolvedTensorMap& map,
                                const std::array<int64_t, 3>& corner) {
  std::vector<std::byte> box(map.box[2] * map.box[1] * kLineBytes);
  const int64_t first = std::max<int64_t>(corner[0], 0);
  const int64_t last = std::min(corner[0] + map.box[0], map.extents[0]);
  for (int64_t line = 0; line < map.box[2] * map.box[1]; ++line) {
    const int64_t y = corner[1] + line % map.box[1];
    const int64_t z = corner[2] + line / map.box[1];
    if (first >= last || y < 0 || y >= map.extents[1] || z < 0 || z >= map.extents[2]) continue;
    std::memcpy(&box[line * kLineBytes + (first - corner[0]) * map.element_bytes],
                map.base + z * map.strides[2] + y * map.strides[1] + first * map.element_bytes,
                (last - first) * map.element_bytes);
  }
  return box;
}

// To the same place in each of `blocks` blocks.
void start_bulk(void* to, const std::vector<std::byte>& data, bool is_swizzled, void* barrier,
                int blocks) {
  Cluster& cluster = Cluster::current();
  require(blocks <= std::ssize(cluster.blocks()), "the cluster has no {} blocks", blocks);
  const size_t offset = shared_offset(to, data.size(), is_swizzled ? kLineBytes : 16);
  for (Block& block :
       blocks == 1 ? std::span(cluster.thread().block, 1) : cluster.blocks().first(blocks)) {
    poison(block.shared.subspan(offset, data.size()));
    cluster.defer([&block, offset, data, is_swizzled, barrier = barrier_offset(barrier)] {
      for (size_t piece = 0; piece < data.size(); piece += 16) {
        const size_t place = is_swizzled ? swizzle_128(offset + piece) : offset + piece;
        std::memcpy(&block.shared[place], &data[piece], 16);
      }
      signal(block, barrier, 0, -static_cast<int>(data.size()));
    });
  }
}

}  // namespace

void check_tensor_map(const codegen::ResolvedTensorMap& map) {
  const auto check = [](bool holds, std::string_view rule) {
    if (!holds) fail(ErrorKind::Environment, "a tensor map breaks the rule that {}", rule);
  };
  check(map.rank >= 1 && map.rank <= 5, "it has 1 to 5 axes");
  check(reinterpret_cast<uintptr_t>(map.base) % 16 == 0, "its address is 16-byte aligned");
  check(map.box[0] * map.element_bytes == kLineBytes, "its lines fill the swizzle's 128 bytes");
  check(map.strides[0] == map.element_bytes, "its innermost axis has no gaps");
  for (int axis = 0; axis < map.rank; ++axis) {
    const int64_t stride = map.strides[axis];
    check(map.extents[axis] >= 1 && map.extents[axis] <= int64_t{1} << 32, "extents are 1 to 2^32");
    check(map.box[axis] >= 1 && map.box[axis] <= 256, "a box's sides are 1 to 256");
    check(axis == 0 || (stride >= 0 && stride % 16 == 0 && stride < int64_t{1} << 40),
          "strides are multiples of 16 bytes below 2^40");
  }
}

}  // namespace isobit::emulator

using namespace isobit::emulator;

void emulate_copy_async(void* to, const void* from, int bytes, int size) {
  Copy copy{static_cast<std::byte*>(to), size, {}};
  shared_offset(to, size, size);
  require(bytes >= 0 && bytes <= size, "cp.async can't copy {} bytes", bytes);
  require(reinterpret_cast<uintptr_t>(from) % size == 0, "cp.async reads a misaligned address");
  if (bytes > 0) std::memcpy(copy.data.data(), from, bytes);
  poison({copy.to, static_cast<size_t>(size)});
  Cluster::current().thread().copies.start(copy);
}

void emulate_commit_copies() { Cluster::current().thread().copies.commit(); }

void emulate_wait_for_copies(int pending) {
  Thread& thread = Cluster::current().thread();
  land_copies(thread, thread.copies.due(pending));
}

void emulate_arrive_after_copies(void* barrier) {
  Thread& thread = Cluster::current().thread();
  Cluster::current().defer(
      [&thread, count = thread.copies.started(), offset = barrier_offset(barrier)] {
        land_copies(thread, count);
        signal(*thread.block, offset, 1, 0);
      });
}

void emulate_copy_box(void* to, const void* map, int x, int y, int z, void* barrier, int blocks) {
  const auto& tensor = *static_cast<const isobit::codegen::ResolvedTensorMap*>(map);
  require(tensor.rank == 3, "a 3d copy gets a map of {} axes", tensor.rank);
  require(x * tensor.element_bytes % 16 == 0, "a box starts at a misaligned address");
  start_bulk(to, read_box(tensor, {x, y, z}), true, barrier, blocks);
}

void emulate_copy_bytes(void* to, const void* from, int bytes, void* barrier, int blocks) {
  require(bytes > 0 && bytes % 16 == 0, "a bulk copy can't move {} bytes", bytes);
  require(reinterpret_cast<uintptr_t>(from) % 16 == 0, "a bulk copy reads a misaligned address");
  const auto* first = static_cast<const std::byte*>(from);
  start_bulk(to, {first, first + bytes}, false, barrier, blocks);
}
