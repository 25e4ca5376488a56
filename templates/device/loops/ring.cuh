// A ring of slots in shared memory, between the waves that fill them and those that read them.
#pragma once

#include "intrinsics/hopper.cuh"

// Each wave keeps its own.
template <int kCount>
struct Cursor {
  int slot = 0;
  int lap = 0;

  DEVICE void advance() {
    if (++slot == kCount) {
      slot = 0;
      lap ^= 1;
    }
  }

  DEVICE void skip(int slots) {
    lap ^= u32(slot + slots) / kCount % 2;
    slot = u32(slot + slots) % kCount;
  }
};

template <typename Slot, int kCount>
struct Ring {
  using At = Cursor<kCount>;

  Slot slots[kCount];
  Barrier full[kCount];
  Barrier empty[kCount];

  // How many arrivals fill a slot, and how many empty it.
  DEVICE void init(int writers, int readers) {
    for (int slot = 0; slot < kCount; ++slot) {
      init_barrier(&full[slot], writers);
      init_barrier(&empty[slot], readers);
    }
  }
  DEVICE void wait_full(At at) { wait_for_phase(&full[at.slot], at.lap); }
  DEVICE void wait_empty(At at) { wait_for_phase(&empty[at.slot], at.lap ^ 1); }
};
