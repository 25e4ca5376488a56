// Feeds mma.sync weights that are computed. It has the members of AsyncFeed that a main loop uses.
#pragma once

#include "feeds/formula.cuh"
#include "feeds/lines.cuh"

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

  struct LineOf {
    using Line = typename Buffer::Line;

    const WeightLines<Config>& lines;
    const Buffer& buffer;
    int step;

    DEVICE Line operator()(u32 own) const {
      const int line =
          Own::first_line() + Own::Fragment::first_line() + Own::Fragment::line_offset(own);
      return buffer.line(lines.product, lines.tile.group, lines.tile.column, step,
                         Own::own_dot_of(own), Own::column_of(line));
    }
  };
  using Step = FormulaStep<Config, Own::kSlices, LineOf>;
  static constexpr bool kHasOddSteps = Step::kHasOddRuns;

  DEVICE Step step_in(const Buffer& buffer, int step) const { return Step({lines_, buffer, step}); }

  DEVICE static void read_slices(u32 (&to)[Own::kSlices][2][4], const Step& step, int k) {
    step.template compute<false>(to, k);
  }

 private:
  WeightLines<Config> lines_;
};
