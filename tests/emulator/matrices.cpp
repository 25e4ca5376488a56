// The matrix instructions that work on registers: ldmatrix, stmatrix, mma.sync and MFMA. Their
// layouts are those of NVIDIA's PTX ISA and AMD's CDNA ISA, and their sums the reference's.
#include <cstring>

#include "reference/matrix_unit.h"
#include "tests/emulator/calls.h"
#include "tests/emulator/cluster.h"

using namespace isobit;
using namespace isobit::emulator;

namespace {

constexpr int kDepth = 16;

struct Fragments {
  float* sums;
  const unsigned* a;
  const unsigned* b;
};

// A row of A or a column of B.
using Line = std::array<uint16_t, kDepth>;

uint16_t element(const unsigned* registers, int index) {
  return registers[index / 2] >> (index % 2 * 16);
}

void add_products(float& sum, bool bf16, const Line& a, const Line& b) {
  sum = reference::step(Cluster::current().grid().unit, bf16 ? DType::BF16 : DType::F16, a.data(),
                        b.data(), kDepth, sum);
}

}  // namespace

// Lane 8m + r names row r of matrix m. Each four lanes get one row of each matrix.
void emulate_load_matrices(unsigned* to, const void* row) {
  shared_offset(row, 16, 16);
  struct {
    unsigned* to;
    const char* row;
  } own{to, static_cast<const char*>(row)};
  Cluster::current().converge("ldmatrix", own, [](auto lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        std::memcpy(&lanes(lane).to[matrix], lanes(8 * matrix + lane / 4).row + lane % 4 * 4, 4);
      }
    }
  });
}

// With .trans, each four lanes hold one column of each matrix.
void emulate_load_matrices_transposed(unsigned* to, const void* row) {
  shared_offset(row, 16, 16);
  struct {
    char* to;
    const char* row;
  } own{reinterpret_cast<char*>(to), static_cast<const char*>(row)};
  Cluster::current().converge("ldmatrix.trans", own, [](auto lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 8; ++i) {
        std::memcpy(lanes(lane).to + 2 * i,
                    lanes(i / 2 * 8 + lane % 4 * 2 + i % 2).row + lane / 4 * 2, 2);
      }
    }
  });
}

void emulate_store_matrices_transposed(void* row, const unsigned* from) {
  shared_offset(row, 16, 16);
  struct {
    char* row;
    const unsigned* from;
  } own{static_cast<char*>(row), from};
  Cluster::current().converge("stmatrix", own, [](auto lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const uint16_t value = element(lanes(lane).from, i);
        std::memcpy(lanes(i / 2 * 8 + lane % 4 * 2 + i % 2).row + lane / 4 * 2, &value, 2);
      }
    }
  });
}

// mma.sync.m16n8k16.row.col
void emulate_mma(bool bf16, float* sums, const unsigned* a, const unsigned* b) {
  Fragments own{sums, a, b};
  Cluster::current().converge("mma.sync", own, [&](auto lanes) {
    std::array<Line, 16> rows;
    std::array<Line, 8> columns;
    for (int lane = 0; lane < 32; ++lane) {
      const int group = lane / 4;
      const int pair = lane % 4 * 2;
      for (int i = 0; i < 8; ++i) {
        rows[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = element(lanes(lane).a, i);
      }
      for (int i = 0; i < 4; ++i) {
        columns[group][pair + i % 2 + i / 2 * 8] = element(lanes(lane).b, i);
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        add_products(lanes(lane).sums[i], bf16, rows[lane / 4 + i / 2 * 8],
                     columns[lane % 4 * 2 + i % 2]);
      }
    }
  });
}

// v_mfma_f32_16x16x16
void emulate_mfma(bool bf16, float* sums, const unsigned* a, const unsigned* b) {
  Fragments own{sums, a, b};
  Cluster::current().converge("MFMA", own, [&](auto lanes) {
    std::array<Line, 16> rows;
    std::array<Line, 16> columns;
    for (int lane = 0; lane < 64; ++lane) {
      for (int i = 0; i < 4; ++i) {
        rows[lane % 16][lane / 16 * 4 + i] = element(lanes(lane).a, i);
        columns[lane % 16][lane / 16 * 4 + i] = element(lanes(lane).b, i);
      }
    }
    for (int lane = 0; lane < 64; ++lane) {
      for (int i = 0; i < 4; ++i) {
        add_products(lanes(lane).sums[i], bf16, rows[lane / 16 * 4 + i], columns[lane % 16]);
      }
    }
  });
}
