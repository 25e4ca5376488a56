// The schedules of the two loops in templates/device/attention.
#include "codegen/route.h"

#include <algorithm>
#include <cmath>

#include "codegen/attention/formulas.h"
#include "codegen/dot/template_step.h"
#include "codegen/dot/traffic.h"
#include "codegen/knobs.h"
#include "codegen/refusal.h"

namespace isobit::codegen {
namespace attention {
namespace {

using language::NodeId;
using language::Op;
using language::Program;

struct Knobs {
  int waves = 1;    // In a block, with 16 rows each.
  int listed = 0;   // A launch lists runs of tokens that share keys. Else a tile has one token.
  int spread = 1;   // The blocks that share a tile's segments.
  int buffers = 2;  // Blocks of keys or of values that shared memory holds.
  int wgmma = 0;    // Four waves take each product together, and four more supply them.
};

const KnobTable<Knobs> kAttentionKnobs("attention",
                                       {{"waves", &Knobs::waves, {1, 2, 4, 8}},
                                        {"listed", &Knobs::listed, {0, 1}},
                                        {"spread", &Knobs::spread, {1, 2, 4, 8, 16, 32, 64, 128}},
                                        {"buffers", &Knobs::buffers, {2, 3, 4, 6, 8, 10, 12}},
                                        {"wgmma", &Knobs::wgmma, {0, 1}, true}});

constexpr int kWaveRows = 16;
constexpr int kTeamWaves = 4;
constexpr int kPipelineBytes = 3072;  // Its barriers, its shares and its ones.
constexpr int kListThreads = 1024;
// Spread segments leave their results in workspace. A tile with more than fit there isn't spread.
constexpr int64_t kMostPartFloats = 16 << 20;
constexpr int64_t kMostSlots = 512;
constexpr int kSlotHeader = 4;
// Launches count their blocks in 32 bits.
constexpr int64_t kMostBlocks = (int64_t{1} << 31) - 1;

// What follows from a schedule's knobs.
struct Tiles {
  Tiles(const Problem& problem, int stage, const Knobs& knobs)
      : a(form_of_stage(problem.plan, stage, &Stage::attention)),
        program(problem.plan.program),
        is_amd(problem.target.vendor == Vendor::Amd),
        threads((knobs.waves + knobs.wgmma * kTeamWaves) * problem.target.wave),
        heads(knobs.waves * kWaveRows),
        stashes_totals(!is_amd && a.value.width > 64),
        stashes_queries(!is_amd && a.key.width + a.value.width > 256) {
    const int rows = heads;
    while (a.sharing_heads % heads != 0) --heads;
    tokens = knobs.listed ? rows / heads : 1;
    groups = *program.constant(extent(a.head)) / heads;
    shared_bytes =
        knobs.buffers * Attention::kBlockKeys * std::max(a.key.width, a.value.width) * 2 +
        rows * (stashes_totals * a.value.width * 4 + stashes_queries * a.key.width * 2) +
        knobs.wgmma * kPipelineBytes;
    fits =
        shared_bytes <= problem.target.shared_bytes &&
        (!is_amd || (knobs.buffers == 2 && knobs.waves <= 4)) &&
        (!knobs.wgmma || (problem.target.unit == MatrixUnit::Hopper && knobs.waves >= kTeamWaves &&
                          knobs.buffers >= 4 && knobs.buffers % 2 == 0 && !stashes_queries &&
                          has_aligned_lines(problem, a)));
  }

  NodeId extent(language::VarId variable) const { return *program.variables[variable].extent; }

  // A guess, which only sizes the grid: the length of an axis that a token's sequence indexes.
  NodeId sequences() const {
    for (const NodeId id : language::reachable(program, {&a.key.load, 1})) {
      const language::Node& node = program[id];
      for (size_t axis = 0; node.op == Op::Load && axis < node.operands.size(); ++axis) {
        if (std::ranges::count(a.sequence, node.operands[axis]) > 0)
          return program.tensors[node.value].shape[axis];
      }
    }
    return extent(a.token);
  }

  const Attention& a;
  const Program& program;
  bool is_amd;
  int threads;
  int heads;            // Of a tile.
  int tokens;           // At most.
  int64_t groups;       // The tiles that one token's heads need.
  bool stashes_totals;  // In shared memory, for lack of registers.
  bool stashes_queries;
  int shared_bytes;
  bool fits;
};

// In microseconds. The lengths are data, so it assumes some.
double estimate_time(const Problem& problem, const Tiles& tiles, const Knobs& knobs,
                     std::span<const int64_t> dyn) {
  constexpr double kLaunch = 2;
  constexpr double kTileStart = 5;
  // Of keys and values, that one wave takes in a microsecond.
  const double wave_elements = knobs.wgmma ? 24'000 : 14'000;
  const auto size = [&](NodeId extent) {
    return std::max(1.0, static_cast<double>(tiles.program.evaluate(extent, dyn)));
  };
  const double tokens = size(tiles.extent(tiles.a.token));
  const double sequences = std::min(size(tiles.sequences()), tokens);
  // As in a server, the tokens beyond one for each sequence belong to a few prompts.
  const double runs = sequences + std::floor((tokens - sequences) / tiles.tokens);
  const double count = runs * static_cast<double>(tiles.groups);
  const double segments =
      tokens > kWaveRows * sequences ? 4 : std::clamp(256 / sequences, 4.0, 32.0);
  const double parts = std::min<double>(knobs.spread, segments);

  const double resident = knobs.wgmma ? 1
                                      : std::clamp(problem.target.shared_bytes / tiles.shared_bytes,
                                                   1, 8 / knobs.waves);
  const double each = std::ceil(count * parts / problem.target.processors);
  const double together = std::min(each, resident);
  const double busy = std::ceil(tokens / runs * tiles.heads / kWaveRows);
  const double elements = Attention::kBlockKeys * (tiles.a.key.width + tiles.a.value.width);
  const double rate = 1 / std::lerp(1 / dot::kCacheBytes, 1 / dot::kMemoryBytes, sequences / runs);
  const double memory = together * 2 * elements / rate;
  const double arithmetic = std::max(1.0, together * busy / 4) * elements / wave_elements;
  const double latency = 2 * dot::kMemoryLatency / (knobs.buffers - 1);
  // Waves that copy their own keys overlap these only by chance.
  const double block = knobs.wgmma ? std::max(memory, arithmetic) + latency / 16 +
                                         0.01 * std::max(knobs.buffers - 8, 0)
                                   : std::hypot(memory, arithmetic, latency);
  const double blocks = segments / parts * static_cast<double>(tiles.a.segment_blocks);
  // Another loop's resident blocks hide one another's starts.
  const double starts = each / together;
  return starts * kTileStart + each / together * blocks * block +
         kLaunch * (knobs.listed + (knobs.spread > 1)) + knobs.spread / parts + 0.1 * knobs.waves;
}

class AttentionRoute : public Route {
 public:
  std::string_view name() const override { return kAttentionKnobs.route(); }

  std::vector<Candidate> candidates(const Problem& problem, int stage, std::span<const int64_t> dyn,
                                    int breadth) const override {
    if (problem.plan.stages[stage].kind != Stage::Loop) return {};
    dot::Shortlist shortlist(breadth);
    kAttentionKnobs.for_each([&](const Knobs& knobs) {
      const Tiles tiles(problem, stage, knobs);
      if (!tiles.fits) return;
      shortlist.offer({knobs.wgmma, knobs.waves, knobs.listed, knobs.spread},
                      estimate_time(problem, tiles, knobs, dyn),
                      [&] { return kAttentionKnobs.print(knobs); });
    });
    return shortlist.cheapest(12);
  }

  bool is_legal(const Problem& problem, int stage, const StageSchedule& schedule) const override {
    const std::optional<Knobs> knobs = kAttentionKnobs.parse(schedule);
    return knobs && problem.plan.stages[stage].kind == Stage::Loop &&
           Tiles(problem, stage, *knobs).fits;
  }

  void lower(const Problem& problem, int stage, const StageSchedule& schedule,
             Executable& executable) const override {
    const Knobs knobs = *kAttentionKnobs.parse(schedule);
    const Tiles tiles(problem, stage, knobs);
    Program& program = executable.program;
    const auto apply = [&](Op op, NodeId a, int64_t b) {
      return program.apply(op, {a, program.integer(b)});
    };
    const NodeId tokens = tiles.extent(tiles.a.token);
    const NodeId rows = program.apply(Op::Mul, {tokens, tiles.extent(tiles.a.head)});
    program.requirements.push_back({apply(Op::LessEqual, rows, kMostBlocks / knobs.spread),
                                    fmt::format("a loop of dots has at most {} tokens times heads",
                                                kMostBlocks / knobs.spread)});

    Formulas formulas(problem, stage);
    const auto add_scratch = [&](std::string_view name, DType dtype, NodeId size) {
      formulas.add_scratch(name, static_cast<int>(program.tensors.size()), dtype);
      program.tensors.push_back(
          {fmt::format("{} {}", name, stage), dtype, {size}, Role::Temporary});
    };
    const auto add_step = [&](dot::TemplateLaunch launch, NodeId blocks) {
      launch.constant("kTileTokens", tiles.tokens);
      launch.constant("kMostPartFloats", kMostPartFloats);
      launch.constant("kMostSlots", kMostSlots);
      launch.constant("kSlotHeader", kSlotHeader);
      executable.steps
          .emplace_back(make_step(problem, stage, launch, formulas.text(), formulas.arguments()))
          .blocks = blocks;
    };

    NodeId runs = tokens;
    if (knobs.listed) {
      add_scratch("runs", DType::I32, apply(Op::Add, tokens, 2));
      add_step({.name = "list_breaks",
                .loop = {"ListBreaks", "attention/runs.cuh"},
                .threads = kListThreads,
                .shared_bytes = 16},
               apply(Op::Min, tokens, 1));
      const NodeId whole = apply(Op::Add, apply(Op::Div, tokens, tiles.tokens), 1);
      runs = program.apply(Op::Min, {tokens, program.apply(Op::Add, {whole, tiles.sequences()})});
    }
    if (knobs.spread > 1) {
      const NodeId floats = apply(Op::Mul, rows, kMostSlots * (tiles.a.value.width + kSlotHeader));
      add_scratch("parts", DType::F32, apply(Op::Min, floats, kMostPartFloats));
      add_scratch("is_spread", DType::I32, rows);
    }
    const NodeId shares = apply(Op::Mul, runs, tiles.groups * knobs.spread);
    add_step(main_launch(tiles, knobs),
             knobs.wgmma ? apply(Op::Min, shares, problem.target.processors) : shares);
    if (knobs.spread > 1) {
      add_step({.name = "join_segments",
                .loop = {"JoinSegments", "attention/parts.cuh"},
                .threads = problem.target.wave},
               rows);
    }
  }

 private:
  static dot::TemplateLaunch main_launch(const Tiles& tiles, const Knobs& knobs) {
    dot::TemplateLaunch launch{.name = "attention_loop",
                               .loop = {"AttentionLoop", "attention/loop.cuh"},
                               .threads = tiles.threads,
                               .shared_bytes = tiles.shared_bytes};
    if (knobs.wgmma) launch.loop = {"AttentionPipeline", "attention/pipeline.cuh"};
    launch.constant("kWaves", knobs.waves);
    launch.constant("kTileHeads", tiles.heads);
    launch.constant("kSpread", knobs.spread);
    launch.constant("kBuffers", knobs.buffers);
    launch.flag("kListed", knobs.listed != 0);
    launch.flag("kStashesTotals", tiles.stashes_totals);
    launch.flag("kStashesQueries", tiles.stashes_queries);
    launch.part("Atom", tiles.is_amd ? dot::Part{"MfmaSquares", "attention/mfma.cuh"}
                                     : dot::Part{"MmaSquares", "attention/mma.cuh"});
    return launch;
  }
};

}  // namespace
}  // namespace attention

const Route& attention_route() {
  static const attention::AttentionRoute route;
  return route;
}

}  // namespace isobit::codegen
