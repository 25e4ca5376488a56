// What isobit costs its host: a warm call beside a bare launch, the time from text or from a bundle
// to a loaded kernel, memory over a million calls, and the MoE layer's workspace. Each runs on the
// first GPU and the host.
//
//   build/bench/runtime_bench [Google Benchmark's flags]
#include <benchmark/benchmark.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <filesystem>

#include "codegen/toolchains/host_module.h"
#include "isobit/bundle.h"
#include "runtime/calls/kernel_state.h"
#include "runtime/devices/cuda_driver.h"
#include "runtime/loading/code_store.h"
#include "support/files.h"
#include "support/median.h"
#include "support/text.h"
#include "tests/common/process.h"
#include "tests/common/scratch.h"

namespace isobit {
namespace {

using testing::ScopedVariable;

// Few enough that the driver's queue never fills, so the time is the host's alone.
constexpr int kCallsPerBatch = 256;

template <typename Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Case activation(int64_t width) {
  return {Kernel::load("silu_and_mul"), {{{"T", 1}, {"D", width}}, {{"F", DType::BF16}}}};
}

// Qwen3-30B's layer on a GPU, and a small one on the host.
Case moe(DeviceId id, int64_t tokens) {
  const int64_t scale = id.kind == DeviceKind::Cpu ? 1 : 16;
  return {Kernel::load("moe"),
          {{{"T", tokens}, {"S", 8}, {"E", 8 * scale}, {"H", 128 * scale}, {"I", 48 * scale}},
           {{"F", DType::BF16}}}};
}

// Compact views with no data.
std::vector<TensorView> views_of(const Case& item, DeviceId id) {
  const auto program = language::specialize(runtime::definition_of(item.kernel), item.bindings);
  std::vector<TensorView> views(program.tensors.size());
  for (int i = 0; i < std::ssize(views); ++i) {
    views[i] = runtime::compact_view(program, i, language::dyn_values(program, item.bindings), id);
  }
  return views;
}

// A call whose arguments are all zeros.
struct ZeroCall {
  ZeroCall(const Case& item, DeviceId id)
      : device(runtime::open_device(id)), kernel(item.kernel), views(views_of(item, id)) {
    for (TensorView& view : views) view.data = zeros(view.elements() * size_of(view.dtype));
    device.synchronize(nullptr);
  }

  void* zeros(size_t bytes) {
    void* data = memory.emplace_back(device, bytes).data();
    device.fill(data, 0, bytes, nullptr);
    return data;
  }

  void run_first() {
    workspace.bytes = kernel.workspace_bytes(views);
    workspace.data = zeros(workspace.bytes);
    kernel.launch(views, nullptr, workspace);
    device.synchronize(nullptr);
  }

  runtime::Device& device;
  Kernel kernel;
  std::vector<TensorView> views;
  std::vector<runtime::Buffer> memory;
  Workspace workspace;
};

// The launch of an activation's one step with nothing of isobit's around it.
std::function<void(runtime::Stream)> bare_launch(const ZeroCall& call) {
  const runtime::Binding binding = call.kernel.state().bind(call.views);
  const codegen::Executable& executable =
      call.kernel.state().select(binding, call.device).pipeline->executable();
  const codegen::Step& step = executable.steps.at(0);
  const auto blocks = static_cast<unsigned>(executable.program.evaluate(step.blocks, binding.dyn));
  auto words = std::make_shared<std::vector<uint64_t>>();
  for (const auto [kind, index, axis] : step.arguments) {
    words->push_back(kind == codegen::Argument::Size ? binding.dyn[index]
                     : kind == codegen::Argument::Stride
                         ? call.views[index].strides[axis]
                         : std::bit_cast<int64_t>(call.views[index].data));
  }
  const std::string code = step.unit.compile().bytes;
  if (!call.device.target().is_gpu()) {
    const auto module = std::make_shared<codegen::HostModule>(code, step.unit.symbol);
    return [=](runtime::Stream) {
      reinterpret_cast<codegen::HostFunction>(module->function())(words->data(), 0, blocks);
    };
  }
  namespace cuda = runtime::cuda;
  cuda::Handle module = nullptr;
  cuda::Handle function = nullptr;
  cuda::check(cuda::driver().load_module(&module, code.c_str()), "load");
  cuda::check(cuda::driver().get_function(&function, module, step.unit.symbol.c_str()), "load");
  std::vector<void*> parameters;
  for (uint64_t& word : *words) parameters.push_back(&word);
  cuda::LaunchAttribute overlap{cuda::kProgrammaticSerialization, {1}};
  cuda::LaunchConfig config{.grid = {blocks, 1, 1},
                            .block = {static_cast<unsigned>(step.threads), 1, 1},
                            .attribute_count = call.device.target().overlaps_launches()};
  return [=, kept = words, launch = cuda::driver().launch](runtime::Stream stream) mutable {
    config.stream = stream;
    config.attributes = &overlap;
    cuda::check(launch(&config, function, parameters.data(), nullptr), "launch");
  };
}

// As in an engine, the thread has the GPU's context from the start.
void make_current(DeviceId id) {
  if (id.kind != DeviceKind::Cuda) return;
  runtime::cuda::Handle context = nullptr;
  runtime::cuda::driver().retain_context(&context, id.index);
  runtime::cuda::driver().push_context(context);
}

template <typename Launch>
double seconds_per_call(runtime::Device& device, runtime::Stream stream, const Launch& launch) {
  const double seconds = seconds_of([&] {
    for (int i = 0; i < kCallsPerBatch; ++i) launch(stream);
  });
  device.synchronize(stream);
  return seconds / kCallsPerBatch;
}

void warm_call(benchmark::State& state, DeviceId id) {
  ZeroCall call(activation(id.kind == DeviceKind::Cpu ? 8 : 7168), id);
  call.run_first();
  const auto bare = bare_launch(call);
  const auto ours = [&](runtime::Stream stream) { call.kernel.launch(call.views, stream); };
  const runtime::Stream stream = call.device.create_stream();
  std::vector<double> bare_seconds;
  std::vector<double> our_seconds;
  for ([[maybe_unused]] const auto turn : state) {
    bare_seconds.push_back(seconds_per_call(call.device, stream, bare));
    state.SetIterationTime(our_seconds.emplace_back(seconds_per_call(call.device, stream, ours)));
  }
  call.device.destroy_stream(stream);
  state.counters["bare_us"] = 1e6 * median(bare_seconds);
  state.counters["extra_us"] = 1e6 * (median(our_seconds) - median(bare_seconds));
}

// Parsing included. Each width is new to every cache.
double seconds_to_load(DeviceId id, int64_t width) {
  const std::array shape{int64_t{1}, 2 * width};
  const std::array x{TensorView::compact(nullptr, DType::BF16, shape, id)};
  return seconds_of([&] { Kernel::load("silu_and_mul").prepare(x); });
}

void text_to_loaded(benchmark::State& state, DeviceId id) {
  static int64_t width = 4096;
  seconds_to_load(id, width += 8);
  for ([[maybe_unused]] const auto turn : state) {
    state.SetIterationTime(seconds_to_load(id, width += 8));
  }
}

// What a new process does, once its device has started. It prints the seconds. isobit's and the
// driver's caches are cold, but the libraries' files are in the system's page cache.
void run_child(std::string_view task, DeviceId id) {
  ZeroCall(activation(8), id).device.synchronize(nullptr);
  if (task == "text") return fmt::print("{}\n", seconds_to_load(id, 7168));
  ZeroCall call(moe(id, 8), id);
  fmt::print("{}\n", seconds_of([&] {
               call.kernel = Kernel::load("moe");
               call.run_first();
             }));
}

void time_children(benchmark::State& state, const char* task, DeviceId id) {
  for ([[maybe_unused]] const auto turn : state) {
    const testing::ScratchFolder folder;
    const ScopedVariable empty_cache("ISOBIT_CACHE_DIR", folder.path());
    const testing::ProcessResult child = testing::run_process(
        {std::filesystem::read_symlink("/proc/self/exe"), "--child", task, to_string(id)});
    if (child.status != 0) return state.SkipWithError(child.output.c_str());
    state.SetIterationTime(std::stod(child.output));
  }
}

void first_text_to_loaded(benchmark::State& state, DeviceId id) {
  time_children(state, "text", id);
}

void first_moe_from_bundle(benchmark::State& state, DeviceId id) {
  const testing::ScratchFolder folder;
  const std::string path = folder.path() / "moe.bundle";
  write_bundle(path, {moe(id, 8)}, std::array{runtime::sku_of(runtime::open_device(id).target())});
  const ScopedVariable variables[] = {{"ISOBIT_BUNDLE", path}, {"ISOBIT_NO_COMPILE", "1"}};
  time_children(state, "bundle", id);
}

// The time is that of asking for the size. `extra_per_slot` is what the workspace holds beyond the
// two intermediates, in bytes.
void moe_workspace(benchmark::State& state, DeviceId id) {
  const Case item = moe(id, state.range(0));
  const std::vector<TensorView> views = views_of(item, id);
  const auto bytes = static_cast<double>(item.kernel.workspace_bytes(views));
  for ([[maybe_unused]] const auto turn : state) {
    benchmark::DoNotOptimize(item.kernel.workspace_bytes(views));
  }
  const auto& sizes = item.bindings.sizes;
  state.counters["bytes"] = bytes;
  state.counters["extra_per_slot"] = bytes / static_cast<double>(sizes.at("T") * sizes.at("S")) -
                                     2.0 * static_cast<double>(sizes.at("I") + sizes.at("H"));
}

double resident_mib() {
  const std::string pages(split(read_file("/proc/self/statm", 1024), ' ').at(1));
  return std::stod(pages) * getpagesize() / (1 << 20);
}

double open_files() {
  const std::filesystem::directory_iterator files("/proc/self/fd");
  return static_cast<double>(std::distance(begin(files), end(files)));
}

// Calls that go round state.range(0) batch sizes. The growth is that after the first two rounds.
void many_shapes(benchmark::State& state, DeviceId id) {
  const int64_t shapes = state.range(0);
  Case item = activation(1);
  item.bindings.sizes["T"] = shapes;
  ZeroCall call(item, id);
  int64_t calls = 0;
  const auto next = [&] {
    call.views[0].shape[0] = call.views[1].shape[0] = 1 + calls++ % shapes;
    call.kernel.launch(call.views);
  };
  while (calls < 2 * shapes) next();
  const double memory = resident_mib();
  const double files = open_files();
  for ([[maybe_unused]] const auto turn : state) next();
  call.device.synchronize(nullptr);
  state.counters["grew_mib"] = resident_mib() - memory;
  state.counters["grew_files"] = open_files() - files;
}

void register_all(DeviceId id) {
  const auto add = [&](std::string_view name, void (*run)(benchmark::State&, DeviceId)) {
    return benchmark::RegisterBenchmark(fmt::format("{}/{}", name, to_string(id)).c_str(), run, id);
  };
  const auto add_timed = [&](std::string_view name, auto run, int turns, benchmark::TimeUnit unit) {
    add(name, run)->UseManualTime()->Iterations(turns)->Unit(unit);
  };
  if (id.kind != DeviceKind::Hip) add_timed("warm_call", warm_call, 200, benchmark::kMicrosecond);
  add_timed("text_to_loaded", text_to_loaded, 10, benchmark::kMillisecond);
  add_timed("first_text_to_loaded", first_text_to_loaded, 2, benchmark::kMillisecond);
  add_timed("first_moe_from_bundle", first_moe_from_bundle, 2, benchmark::kMillisecond);
  add("many_shapes", many_shapes)->Arg(1000)->Iterations(1'000'000);
  add("moe_workspace", moe_workspace)->Arg(1)->Arg(4096)->Iterations(10'000);
}

}  // namespace
}  // namespace isobit

int main(int argc, char** argv) {
  using namespace isobit;
  // The driver has a cache of its own, which would hide the time that it takes to assemble.
  const ScopedVariable no_driver_cache("CUDA_CACHE_DISABLE", "1");
  if (argc == 4 && std::string_view(argv[1]) == "--child") {
    run_child(argv[2], parse_device(argv[3]));
    return 0;
  }
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  const testing::ScratchFolder folder;
  const ScopedVariable cache("ISOBIT_CACHE_DIR", folder.path());
  make_current(best_device());
  register_all(best_device());
  if (best_device() != DeviceId()) register_all({});
  benchmark::RunSpecifiedBenchmarks();
}
