// wgmma.m64nNk16, and k32 for e4m3, as the PTX ISA describes it. Its operands are K-major in shared
// memory, or the first is in registers and has the descriptor 0. The second may also be N-major.
//
// A wgmma may run at any time until it is waited for. So it reads its operands when it starts, they
// must be the same when it ends, and in between its accumulator's registers hold poison.
#include <algorithm>
#include <bit>
#include <cstring>

#include "reference/matrix_unit.h"
#include "tests/emulator/calls.h"
#include "tests/emulator/cluster.h"
#include "tests/emulator/copies.h"

using namespace isobit;
using namespace isobit::emulator;

namespace {

constexpr int kLanes = 32;
constexpr int kDepth = 16;  // In pairs of bytes, whatever the format.
constexpr DType kFormats[] = {DType::F16, DType::BF16, DType::E4M3};
constexpr int kWaveRows = 16;
constexpr size_t kSharedBase = 1024;  // The system keeps the first KiB of the shared window.
constexpr uint32_t kBusyRegister = 0x7fdead00;

struct Operands {
  float* sums;
  const uint32_t* registers;
  uint64_t a, b;
  bool accumulate;
  bool transposes_b;
};

Thread& self() { return Cluster::current().thread(); }

// Rows [first, first + count) of the matrix that a descriptor names.
std::vector<uint16_t> read_operand(uint64_t descriptor, int first, int count) {
  const size_t start = (descriptor & 0x3fff) << 4;
  const size_t stride = (descriptor >> 32 & 0x3fff) << 4;
  require(descriptor >> 62 == 1, "only the 128-byte swizzle is emulated");
  require((descriptor & 0x3fffc000c000c000) == 0, "a descriptor sets reserved or offset bits");
  require(start % 1024 + 2 * kDepth <= 128 && stride % 1024 == 0,
          "an operand's bands don't start where the swizzle's pattern does");
  const std::span<std::byte> shared = self().block->shared;
  std::vector<uint16_t> rows(count * kDepth);
  for (int piece = 0; piece < 2 * count; ++piece) {
    const int row = first + piece / 2;
    const size_t offset =
        swizzle_128(start + row / 8 * stride + row % 8 * 128 + piece % 2 * 16) - kSharedBase;
    require(offset < shared.size(), "a wgmma reads outside shared memory");
    std::memcpy(&rows[piece * 8], &shared[offset], 16);
  }
  return rows;
}

// An N-major one has a line of 64 rows for each k.
std::vector<uint16_t> read_second(uint64_t descriptor, int width, bool is_transposed) {
  if (!is_transposed) return read_operand(descriptor, 0, width);
  require(width == 64, "a transposed operand is emulated only at a width of 64");
  std::vector<uint16_t> rows(width * kDepth);
  for (int first = 0; first < width; first += kDepth) {
    const std::vector<uint16_t> square = read_operand(descriptor + first / 8, 0, kDepth);
    for (int i = 0; i < kDepth * kDepth; ++i)
      rows[(first + i % kDepth) * kDepth + i / kDepth] = square[i];
  }
  return rows;
}

std::vector<uint16_t> read_own_rows(uint64_t a) {
  return read_operand(a, self().self.thread / kLanes % 4 * kWaveRows, kWaveRows);
}

std::vector<uint16_t> read_registers(std::span<const unsigned* const> lanes) {
  std::vector<uint16_t> rows(kWaveRows * kDepth);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      std::memcpy(&rows[(lane / 4 + i % 2 * 8) * kDepth + i / 2 * 8 + lane % 4 * 2],
                  &lanes[lane][i], 4);
    }
  }
  return rows;
}

// Takes the lanes' registers over, unless a wgmma in flight has already.
Accumulator& claim_accumulator(FunctionRef<Operands&(int)> lanes, int count) {
  Accumulator& accumulator = self().wave->accumulators[lanes(0).sums];
  if (accumulator.multiplies++ > 0) {
    require(accumulator.values.size() == kLanes * count, "wgmmas in flight differ in shape");
    return accumulator;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    float* sums = lanes(lane).sums;
    accumulator.registers.push_back(sums);
    accumulator.values.insert(accumulator.values.end(), sums, sums + count);
    std::fill_n(sums, count, std::bit_cast<float>(kBusyRegister));
  }
  return accumulator;
}

float add_products(DType dtype, const uint16_t* a, const uint16_t* b, float sum) {
  const MatrixUnit unit = Cluster::current().grid().unit;
  if (size_of(dtype) == 2) return reference::step(unit, dtype, a, b, kDepth, sum);
  return reference::step(unit, dtype, reinterpret_cast<const uint8_t*>(a),
                         reinterpret_cast<const uint8_t*>(b), 2 * kDepth, sum);
}

void start_multiply(DType dtype, int width, FunctionRef<Operands&(int)> lanes) {
  Wave& wave = *self().wave;
  const Operands& first = lanes(0);
  require(wave.fenced, "a wgmma has no wgmma.fence since its registers were last free");
  for (int lane = 1; lane < kLanes; ++lane) {
    require(lanes(lane).a == first.a && lanes(lane).b == first.b &&
                lanes(lane).accumulate == first.accumulate,
            "the lanes of a wave give a wgmma different operands");
  }
  std::vector<const unsigned*> registers;
  for (int lane = 0; lane < kLanes && first.registers != nullptr; ++lane) {
    registers.push_back(lanes(lane).registers);
  }
  Multiply multiply{first.sums,
                    first.a,
                    first.b,
                    registers.empty() ? read_own_rows(first.a) : read_registers(registers),
                    read_second(first.b, width, first.transposes_b),
                    first.transposes_b,
                    registers};
  float* sum = claim_accumulator(lanes, width / 2).values.data();
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < width / 2; ++i, ++sum) {
      const int row = lane / 4 + i / 2 % 2 * 8;
      const int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
      *sum = add_products(dtype, &multiply.a_read[row * kDepth], &multiply.b_read[column * kDepth],
                          first.accumulate ? *sum : 0);
    }
  }
  wave.multiply_history = ((wave.multiply_history * 31 + first.a) * 31 + first.b) * 31 + width;
  wave.multiplies.start(std::move(multiply));
}

void end_multiply(const Multiply& multiply) {
  require((multiply.a == 0 || read_own_rows(multiply.a) == multiply.a_read) &&
              read_second(multiply.b, multiply.b_read.size() / kDepth, multiply.transposes_b) ==
                  multiply.b_read,
          "shared memory changed under a wgmma in flight");
  require(multiply.a_registers.empty() || read_registers(multiply.a_registers) == multiply.a_read,
          "an operand's registers changed under a wgmma in flight");
  Wave& wave = *self().wave;
  Accumulator& accumulator = wave.accumulators.at(multiply.accumulator);
  if (--accumulator.multiplies > 0) return;
  const float* value = accumulator.values.data();
  for (float* registers : accumulator.registers) {
    for (float& sum : std::span(registers, accumulator.values.size() / kLanes)) {
      require(std::bit_cast<uint32_t>(sum) == kBusyRegister,
              "a register was written under a wgmma in flight");
      sum = *value++;
    }
  }
  wave.accumulators.erase(multiply.accumulator);
  wave.fenced = false;
}

// For the instructions that have no operands of each lane's own.
void once_for_wave(std::string_view instruction, FunctionRef<void(Wave&)> execute) {
  int none = 0;
  Cluster::current().converge(instruction, none, [&](auto /*lanes*/) { execute(*self().wave); });
}

}  // namespace

unsigned emulate_shared_address(const void* pointer) {
  return kSharedBase + shared_offset(pointer, 0, 1);
}

void emulate_begin_multiplies() {
  once_for_wave("wgmma.fence", [](Wave& wave) { wave.fenced = true; });
}

void emulate_multiply_async(int format, int width, float* sums, const unsigned* registers,
                            unsigned long long a, unsigned long long b, bool accumulate,
                            bool transposes_b) {
  Operands own{sums, registers, a, b, accumulate, transposes_b};
  Cluster::current().converge("wgmma", own,
                              [&](auto lanes) { start_multiply(kFormats[format], width, lanes); });
}

void emulate_commit_multiplies() {
  once_for_wave("wgmma.commit_group", [](Wave& wave) { wave.multiplies.commit(); });
}

void emulate_wait_for_multiplies(int pending) {
  once_for_wave("wgmma.wait_group", [&](Wave& wave) {
    wave.multiplies.end_first(wave.multiplies.due(pending), end_multiply);
  });
}
