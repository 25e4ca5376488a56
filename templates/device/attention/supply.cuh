// The feed of attention/pipeline.cuh: a warpgroup of its own finds the block's shares, and copies
// their queries, keys and values. It runs ahead of the products, from one share into the next.
#pragma once

#include "attention/pages.cuh"
#include "attention/share.cuh"
#include "loops/ring.cuh"

constexpr int kTeamWaves = 4;  // A warpgroup.
constexpr int kTeamSize = kTeamWaves * kWave;

template <typename Config>
struct Supplies {
  // A block's keys and values, or before a share's first block, each warpgroup's queries.
  using Pair = typename PagedFeed<Config>::Buffer[2];
  static constexpr int kPairs = Config::kBuffers / 2;
  static constexpr int kShares = 4;

  Ring<Pair, kPairs> pairs;
  Ring<Share<Config>, kShares> shares;  // After the last comes one with no rows.
  int claims[2];
};

template <typename Config>
class Supplier {
  using Product = ProductOf<Config>;
  static constexpr int kWaveLines = kBlockKeys / kTeamWaves;
  static constexpr int kTeams = Config::kWaves / kTeamWaves;

 public:
  DEVICE Supplier(const Product& product, Supplies<Config>& supplies)
      : product_(product), supplies_(supplies) {}

  DEVICE void run() {
    const u32 tiles = RowTile<Config>::count(product_);
#pragma unroll 1
    for (u32 number = block_index(); number < tiles * Config::kSpread; number = next(number)) {
      const Share<Config> share(product_, number, tiles, place());
      if (share.is_idle) continue;
      announce(share);
      supply(share);
    }
    announce({});
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  DEVICE static int place() { return u32(thread_index()) % kTeamSize; }
  DEVICE static int first_line() { return place() / kWave * kWaveLines; }

  // Where a launch has cleared a counter, blocks claim their shares as they need them.
  DEVICE u32 next(u32 number) {
    if constexpr (Config::kListed) {
      int& claim = supplies_.claims[claimed_ ^= 1];
      if (place() == 0) claim = global_increment(product_.runs() + kClaimCount);
      team_barrier<kTeamSize>(kTeams);
      number = claim;
    }
    return number + block_count();
  }

  DEVICE void announce(const Share<Config>& share) {
    if (place() == 0) {
      supplies_.shares.wait_empty(share_);
      supplies_.shares.slots[share_.slot] = share;
      arrive(&supplies_.shares.full[share_.slot]);
    }
    share_.advance();
    wave_barrier();
  }

  // Each half of a wave finds the wave's lines of one buffer, and then the wave copies them.
  DEVICE void supply(const Share<Config>& share) {
    const int own_half = lane_index() / kWaveLines;
    const int member = first_line() + lane_index() % kWaveLines;
    const int query_place = own_half * kBlockKeys + member;
    const u16* query = product_.query_line(share.row(product_, query_place), 0, 0);
    supplies_.pairs.wait_empty(pair_);
#pragma unroll
    for (int team = 0; team < kTeams; ++team)
      copy<Product::kDepth>(team, query_place < share.rows ? query : nullptr, team);
    finish_pair();

    const typename Product::Row row = share.row(product_, 0);
#pragma unroll 1
    for (i64 block = share.blocks.first; block < share.blocks.last; block += 2) {
      const u16* key = nullptr;
      const u16* value = nullptr;
      if (share.keys.has(i64(u64(block + own_half) * kBlockKeys + member))) {
        key = product_.key_line(row, block + own_half, member);
        value = product_.value_line(row, block + own_half, member);
      }
#pragma unroll 1
      for (int half = 0; half < 2 && block + half < share.blocks.last; ++half) {
        supplies_.pairs.wait_empty(pair_);
        copy<Product::kDepth>(0, key, half);
        copy<Product::kColumns>(1, value, half);
        finish_pair();
      }
    }
  }

  // A lane takes the same piece of each strip, so that one address serves them all.
  template <int kWidth>
  DEVICE void copy(int buffer, const u16* own, int half) const {
    constexpr int kPassLines = kWave / Lines::kStripPieces;
    const Lines to{supplies_.pairs.slots[pair_.slot][buffer]};
    const int piece = lane_index() % Lines::kStripPieces;
#pragma unroll
    for (int first = 0; first < kWaveLines; first += kPassLines) {
      const int line = first % 8 + lane_index() / Lines::kStripPieces;
      const int octet = first / 8 * 8;
      const auto* from =
          reinterpret_cast<const u16*>(shuffle_wide(i64(own), half * kWaveLines + octet + line));
      Piece* start = to.piece(first_line() + line, piece) + octet * Lines::kStripPieces;
#pragma unroll
      for (int strip = 0; strip < kWidth / 64; ++strip) {
        copy_async(start + strip * kBlockKeys * Lines::kStripPieces,
                   advance(from, piece * 8) + strip * 64, from != nullptr ? 16 : 0);
      }
    }
  }

  DEVICE void finish_pair() {
    arrive_after_copies(&supplies_.pairs.full[pair_.slot]);
    pair_.advance();
  }

  const Product& product_;
  Supplies<Config>& supplies_;
  Cursor<Supplies<Config>::kPairs> pair_;
  Cursor<Supplies<Config>::kShares> share_;
  int claimed_ = 0;
};
