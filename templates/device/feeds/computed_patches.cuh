// Feeds mma.sync weights that are computed. It has the members of AsyncFeed that a main loop uses.
#pragma once

#include "feeds/lines.cuh"
#include "feeds/windows.cuh"

template <typename Config>
class ComputedPatches {
  using Own = Patch<Config>;

 public:
  using Buffer = Windows<Config, Config::kColumns>;

  DEVICE explicit ComputedPatches(const WeightLines<Config>& lines) : lines_(lines) {}

  DEVICE void start(Buffer& to, int step) const {
    to.template start<Config::kTeamThreads>(lines_.product, lines_.tile.group, lines_.tile.column,
                                            step, team_thread<Config>());
  }

  struct Step {
    const WeightLines<Config>& lines;
    const Buffer& buffer;
    int number;

    DEVICE typename Buffer::Line line(int own) const {
      const int line =
          Own::first_line() + Own::Fragment::first_line() + Own::Fragment::line_offset(own);
      return buffer.line(lines.product, lines.tile.group, lines.tile.column, number,
                         Own::own_dot_of(own), Own::column_of(line));
    }
  };

  DEVICE Step step_in(const Buffer& buffer, int step) const { return {lines_, buffer, step}; }

  template <int kSlices>
  DEVICE static void read_slices(u32 (&to)[kSlices][2][4], const Step& step, int k) {
    Buffer::template compute<false>(to, k, [&](int own) { return step.line(own); });
  }

 private:
  WeightLines<Config> lines_;
};
