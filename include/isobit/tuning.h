// Checking, tuning and timing kernels, one call at a time or in sweeps over a workload.
// Everything here throws isobit::Error.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "isobit/kernel.h"
#include "isobit/system.h"

namespace isobit {

// Where a generated tensor's elements lie. Everything counts elements.
struct Placement {
  std::vector<int64_t> strides;  // Row-major if empty.
  int64_t row_padding = 0;       // The gap after each row of a row-major tensor.
  int64_t offset = 0;            // Of the first element, from an aligned address.
};

// How the values of generated `index` tensors are spread.
enum class Routing { Uniform, Zipf };

// Reads "uniform" or "zipf", in any letter case.
Routing parse_routing(std::string_view text);

// One kernel at one set of sizes and types, on generated inputs.
struct Case {
  Kernel kernel;
  Bindings bindings;
  std::map<std::string, Placement> placements;  // By parameter. The others are compact.
  Routing routing = Routing::Uniform;
};

using Workload = std::vector<Case>;

// "moe/E=8/F=bf16/H=4096/I=7168/S=2/T=64", then any placements and routing. Any text but a shipped
// kernel's adds a hash of its tokens, as in "/@5c1e09ab".
std::string name_of(const Case& item);

// Throws if the kernel of a case doesn't accept its bindings or placements. It needs no device.
void validate(std::span<const Case> cases);

// Every combination of settings such as "F=bf16" and "T=1,8,64".
std::vector<Bindings> expand_settings(const Signature& signature,
                                      std::span<const std::string> settings);

// The cases of a workload file (docs/tuning.md), at the sizes that it gives for such a device.
Workload read_workload(const std::string& path, DeviceKind device);
// A workload file with one entry for each case.
std::string workload_json(const Workload& workload);

struct ModelOptions {
  int64_t tensor_parallel = 1;
  int64_t expert_parallel = 1;
  // Overrides of the token counts T, the dtype F and the dtype W of FP8 experts, such as "T=1,8".
  // By default T is every power of two up to 16,384. docs/models.md has the other settings.
  std::vector<std::string> settings;
};

struct ModelPlan {
  std::string summary;             // What was read, on one line.
  std::vector<std::string> notes;  // What was assumed or left out.
  Workload workload;
};

// The kernels that a mixture-of-experts model needs, from its config.json or the folder of one.
ModelPlan plan_model(const std::string& path, const ModelOptions& options = {});

// One schedule that was tried.
struct Trial {
  std::string schedule;
  double microseconds = 0;  // 0 if it wasn't timed.
  std::string fault;        // Why it was rejected. Any such reason is a fault in the compiler.
};

struct Result {
  enum Status {
    Measured,
    Cached,   // The user's table already had this bucket; the figures are the stored ones.
    Skipped,  // The budget ran out first.
    Failed,   // See `error`.
  } status = Measured;
  std::string error;
  ErrorKind error_kind = ErrorKind::Internal;

  std::string name;  // name_of() the case.
  std::string sku;
  std::string schedule;  // The winner, or the one that was asked for. Empty if it is wrong.
  std::vector<Trial> trials;

  // Of one call, with cold caches.
  double microseconds = 0;
  double default_microseconds = 0;
  double floor_microseconds = 0;  // What memory bandwidth and the matrix units allow.
  std::vector<double> repetitions;
  int64_t calls_per_repetition = 0;

  // Rows are positions on the outputs' first axes. The reference computed `rows_compared` of them,
  // which hold `bits_compared`. On the other rows, the schedules were compared with one another.
  int64_t rows = 0;
  int64_t rows_compared = 0;
  int64_t bits_compared = 0;
  int64_t bits_differing = 0;  // Over all the trials.
  std::string output_hash;     // Of all the outputs' values, whatever their strides.

  std::string table;  // After tuning, the text of a table that holds this result.

  // Whether a trial was rejected.
  bool has_fault() const;
};

enum class Task {
  Check,  // Compare with the reference, on inputs that include special values and bad indices.
  Tune,   // Search, check every candidate, and store the winner in the user's table.
  Bench,  // Check, then time, the schedule that a call would get.
};

struct TaskOptions {
  std::string schedule;     // Check and Bench: this one, in place of the tables'.
  bool exhaustive = false;  // Check: every schedule. Tune: more, and none dropped early.
  bool retune = false;      // Tune: measure even what the user's table has.
  int repetitions = 10;     // Bench.
};

// Tunes one call, on the values and strides of its arguments, and stores the winner. The outputs
// may be left out. No argument is written. Work that produces them must have finished.
Result tune(const Kernel& kernel, std::span<const TensorView> arguments,
            const TaskOptions& options = {});

// Does what kernel.launch(arguments) does, with the interpreter, and waits for it. The arguments
// may be on any device. `dot` rounds as on `target`: by default, as on the arguments' device.
void run_reference(const Kernel& kernel, std::span<const TensorView> arguments,
                   std::string_view target = {});

struct SweepOptions {
  Task task = Task::Check;
  TaskOptions each;
  std::vector<DeviceId> devices;  // They share the cases. If empty, the best one present.
  std::optional<double> budget_seconds;

  // Runs the cases in a forked worker for each device, so that a schedule that faults or hangs
  // costs only itself. This process must not have used a GPU: see probe_devices(). Without it, the
  // cases run here, on the first device.
  bool isolate = false;
  // When one run of a schedule counts as hung. By default 10 on a GPU and 300 on the host.
  std::optional<double> timeout_seconds;

  // Called on the caller's thread. `index` is the case's place in the workload.
  std::function<void(size_t index, std::string_view activity, double fraction)> on_progress;
  std::function<void(size_t index, const Result& result)> on_result;
};

// A result for each case. It throws if any case is ill-formed, before it runs the first.
std::vector<Result> run_sweep(const Workload& workload, const SweepOptions& options);

// devices(), asked of a child process, so that this one can still fork workers that use a GPU.
std::vector<DeviceDescription> probe_devices();

std::string results_json(std::span<const Result> results);

// The results of Task::Bench on a workload, as Google Benchmark writes them.
std::string benchmark_json(const Workload& workload, std::span<const Result> results,
                           const DeviceDescription& device, std::string_view commit);

// The text of one table with all the results of Task::Tune.
std::string table_text(std::span<const Result> results);

// Adds those results to a table file, which may be new, or with no path to the user's tables.
void add_to_table(std::span<const Result> results, const std::string& path);

// Merges table files, and the tables of cache folders, into the file `out`, or else into the user's
// tables. Of two entries for one bucket the faster stays. Returns the number of buckets read.
int64_t merge_tables(std::span<const std::string> paths, const std::string& out = {});

}  // namespace isobit
