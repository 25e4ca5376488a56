// The wave of wgmma.cuh that finds tiles, and loads what the other waves need to know of them.

// Blocks that claim each tile just before they need it start tiles in order, so those that share
// rows or weights read them at about the same time.
DEVICE int claim_tile(const Stage& stage, Plan& plan, int lap) {
  int number = 0;
  if (lane_index() == 0 && cluster_rank() == 0) {
    number = block_count() / kCluster + global_increment(stage.claims());
    if constexpr (kCluster > 1) send_to(&plan.number, number, &plan.claimed, 1);
  } else if (lane_index() == 0) {
    arrive_expecting(&plan.claimed, sizeof(int));
    wait_for_phase(&plan.claimed, lap);
    number = plan.number;
  }
  return shuffle(number, 0);
}

// `row_at` takes a place in the tile.
template <typename RowAt>
DEVICE void write_plan(const Stage& stage, const Tile& tile, RowAt row_at, Plan& plan) {
  bool has_zeros = false;
  if (tile.rows > 0) {
    constexpr int kPerLane = ceil_div(kRows, kWave);
    int rows[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      rows[i] = row_at(minimum(lane_index() + i * kWave, tile.rows - 1));
    }
    Stage::Row values[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = stage.row(rows[i]);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int place = lane_index() + i * kWave;
      if (place >= kRows || i * kWave >= tile.rows) break;
      const Element* input = stage.input(rows[i]);
      has_zeros |= !input;
      plan.inputs[place] = input;
      plan.rows[place] = values[i];
    }
  }
  has_zeros = lanes_where(has_zeros) != 0;
  if (lane_index() == 0) {
    plan.tile = tile;
    plan.has_zeros = has_zeros;
  }
}

// Plans the first tile that exists of those from `number` on that are this block's.
DEVICE void plan_scanned(const Stage& stage, Shared& shared, int& number, Plan& plan) {
  Tile tile{0, 0, -1};
  for (; number < stage.rows() * column_tiles(stage); number += block_count()) {
    wave_barrier();
    tile = scan_for_tile(stage, number, shared.members);
    if (tile.rows >= 0) break;
  }
  wave_barrier();
  write_plan(stage, tile, [&](int place) { return shared.members[place]; }, plan);
}

// Neighbouring lanes load one row's scales for neighbouring blocks, and all loads go together.
DEVICE void load_leg(const Stage& stage, const Strip& strip, int first_step, Leg& leg) {
  constexpr int kSteps = kFolds ? kLegSteps : 1;
  constexpr int kPerPass = minimum(kWave / kSteps, kChunkRows);
  const Plan& plan = strip.plan;
  const int rows = shuffle(plan.tile.rows, 0);
  if (rows == 0) return;
  const int step = lane_index() % kSteps;
  const int own = lane_index() / kSteps % kPerPass;
  const auto column_scales = [&](int run) {
    return stage.column_scales(plan.tile.group, strip.column() + run * kScaleColumns,
                               first_step + step);
  };
  const Stage::ColumnScales first_run = column_scales(minimum(own, kScaleRuns - 1));
  Stage::RowScales values[kRows / kPerPass];
#pragma unroll
  for (int i = 0; i < kRows / kPerPass; ++i) {
    values[i] =
        stage.row_scales(plan.rows[minimum(i * kPerPass + own, rows - 1)].index, first_step + step);
  }
#pragma unroll
  for (int i = 0; i < kRows / kPerPass; ++i) {
    const u32 row = i * kPerPass + own;
    leg.lanes[step][row / 16 * 4 + row % 8 / 2].rows[row % 16 / 8 * 2 + row % 2] = values[i];
  }
  if (own < kScaleRuns) leg.runs[step][own] = first_run;
#pragma unroll 4
  for (int run = own + kPerPass; run < kScaleRuns; run += kPerPass) {
    leg.runs[step][run] = column_scales(run);
  }
}

DEVICE void load_scales(const Stage& stage, Shared& shared, Plan& plan, LegCursor& at) {
  wave_barrier();
  for_each_strip_of(stage, plan, [&](const Strip& strip) {
#pragma unroll 1
    for (int step = 0; step < strip_steps(stage); step += kLegSteps, at.advance()) {
      shared.leg_ring.wait_empty(at);
      load_leg(stage, strip, step, shared.legs[at.slot]);
      arrive(&shared.leg_ring.full[at.slot]);
    }
  });
}

DEVICE void plan_tiles(const Stage& stage, Shared& shared) {
  const TileWalk walk(stage);
  PlanCursor at;
  LegCursor leg_at;
  for (int number = block_index() / kCluster;;) {
    Plan& plan = shared.plans[at.slot];
    if constexpr (kGrouping == Grouping::Scan) {
      plan_scanned(stage, shared, number, plan);
    } else {
      const PlacedTile found = walk.find(number, cluster_rank());
      const auto row_at = [&](int place) { return stage.row_at(found.first + place); };
      write_plan(stage, found.tile, row_at, plan);
      if (kApartRows > 0 && lane_index() == 0) plan.is_apart = found.is_apart;
    }
    arrive(&shared.plan_ring.full[at.slot]);
    wave_barrier();
    if (plan.tile.rows < 0) return;
    if constexpr (kFolds) {
      if constexpr (kEarly) wait_for_predecessor();  // It may write the scales.
      load_scales(stage, shared, plan, leg_at);
    }

    const PlanCursor done = at;
    at.advance();
    shared.plan_ring.wait_empty(at);
    if constexpr (kClaims) {
      wait_for_phase(&plan.ending, done.lap);
      number = claim_tile(stage, plan, done.lap);
    } else {
      number += block_count() / kCluster;
    }
  }
}
