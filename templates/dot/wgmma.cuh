// The main loop for many rows, and for e4m3, on sm_90a: persistent blocks, with a role for each
// wave.
//
// Weights take wgmma's fixed 64-wide side and rows its other side, whose width each tile picks at
// run time. So a group pays for its rows rounded up to kRowUnit, not to a whole tile.
//
//   wave 0      plans tiles: finds their rows, and loads their scales and epilogue's values
//   wave 1      copies weights, with TMA; blocks that share them fetch a part each for all
//   waves 2, 3  gather rows, with cp.async
//   the others  kConsumers warpgroups, which multiply and then finish their own columns
//
// With a spool, wave 1 stores the results, and wave 2 copies the weights as well as rows.

DEVICE void run(const Stage& stage) {
  Shared& shared = shared_memory<Shared>();
  const int wave = shuffle(thread_index() / kWave, 0);
  if (thread_index() == 0) {
    shared.buffer_ring.init(1 + kGatherThreads, kConsumerWaves * kCluster);
    shared.plan_ring.init(kWave,
                          (kSpools ? kWave : 1) + kGatherThreads + kConsumers * kGroupThreads);
    shared.leg_ring.init(kWave, kConsumers * kGroupThreads);
    shared.spool_ring.init(kConsumers * kGroupThreads, kWave);
    for (Plan& plan : shared.plans) {
      init_barrier(&plan.claimed, 1);
      init_barrier(&plan.ending, 1);
    }
    publish_barriers();
    for (int dot = 0; dot < kDots && !kPlainLoads; ++dot) prefetch_map(stage.weight_map(dot));
  }
  if constexpr (kCluster > 1) {
    cluster_barrier();
  } else {
    block_barrier();
  }
  // Early, plans and weights don't wait for the step that makes the inputs.
  if (!kEarly || wave >= (kSpools ? 1 : 2)) {
    wait_for_predecessor();
    release_successor();
  }

  if (wave < 4) {
    if constexpr (kConsumerRegisters > 0) shrink_registers<kProducerRegisters>();
    if (wave == 0) {
      plan_tiles(stage, shared);
    } else if (wave >= 2) {
      gather_inputs(stage, shared);
    } else if constexpr (kSpools) {
      empty_spool(stage, shared);
    } else if (lane_index() == 0) {
      copy_weights(stage, shared);
    }
  } else {
    if constexpr (kConsumerRegisters > 0) grow_registers<kConsumerRegisters>();
    consume(stage, shared, wave - 4);
  }
  // A block's barriers must outlive the other blocks' arrivals at them.
  if constexpr (kCluster > 1) cluster_barrier();
}
