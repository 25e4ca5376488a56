// A walk numbers a product's tiles. A whole wave calls each of its functions, and all the lanes get
// the same answer.
//
//   Walk(product, members)   `members` is room in shared memory for Walk::kMembers rows
//   find(number, rank)       the tile with that number, for block `rank` of its cluster
//   find_next(number, rank)  the same, but it may move `number` on to this block's next tile
//   row(found, place)        the row at a place in the tile that was found last
//   list(found)              puts all of that tile's rows in `members`, which must have room
#pragma once

#include "tile.cuh"

struct FoundTile {
  Tile tile;
  int first = 0;          // Where a listed group has the tile's first row.
  bool is_apart = false;  // The blocks of its cluster have different weights.
};

// For the first wave of a team that has one tile. A barrier of the team must follow.
template <typename Config>
DEVICE void find_team_tile(const ProductOf<Config>& product, int number, Tile& tile, int* members) {
  const typename Config::Walk walk(product, members);
  const FoundTile found = walk.find(number, 0);
  walk.list(found);
  if (lane_index() == 0) tile = found.tile;
}
