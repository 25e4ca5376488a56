// What CUDA's and HIP's devices have in common. The two drivers have the same calls for memory,
// streams, graphs and events, under other names.
#pragma once

#include <fmt/core.h>

#include <algorithm>

#include "runtime/devices/device.h"

namespace isobit::runtime {

// Both drivers number these alike.
inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr int kThreadLocalCapture = 1;
inline constexpr int kRelaxedCapture = 2;

// `Context` stands for one GPU. It has
//   static api()               the driver's functions
//   static check(result, text) throws unless the call succeeded
//   enter()                    makes the GPU the thread's current one, while its result lives
template <typename Context>
class GpuDevice : public Device {
 public:
  GpuDevice(DeviceInfo info, int device) : Device(std::move(info)), context_(device) {}

  void* allocate(size_t bytes) override {
    const auto scope = context_.enter();
    void* memory = nullptr;
    check(api().allocate(&memory, std::max<size_t>(bytes, 1)),
          fmt::format("allocate {} bytes", bytes));
    return memory;
  }

  void release(void* memory) noexcept override { give_back(api().release, memory); }

  void upload(void* to, const void* from_host, size_t bytes, Stream stream) override {
    const auto scope = context_.enter();
    if (bytes > 0) check(api().upload(to, from_host, bytes, stream), "copy to the GPU");
    synchronize(stream);
  }

  void download(void* to_host, const void* from, size_t bytes, Stream stream) override {
    const auto scope = context_.enter();
    if (bytes > 0) check(api().download(to_host, from, bytes, stream), "copy from the GPU");
    synchronize(stream);
  }

  void copy(void* to, const void* from, size_t bytes, Stream stream) override {
    const auto scope = context_.enter();
    if (bytes > 0) check(api().copy(to, from, bytes, stream), "copy within the GPU");
  }

  void fill(void* to, uint8_t byte, size_t bytes, Stream stream) override {
    const auto scope = context_.enter();
    if (bytes > 0) check(api().fill(to, byte, bytes, stream), "fill memory");
  }

  Stream create_stream() override {
    const auto scope = context_.enter();
    Stream stream = nullptr;
    check(api().create_stream(&stream, kNonBlockingStream), "make a stream");
    return stream;
  }

  void destroy_stream(Stream stream) noexcept override { give_back(api().destroy_stream, stream); }

  void synchronize(Stream stream) override {
    const auto scope = context_.enter();
    check(api().synchronize(stream), "finish a stream's work");
  }

  bool is_capturing(Stream stream) override {
    const auto scope = context_.enter();
    int status = 0;
    check(api().capture_status(stream, &status), "tell whether a stream is being captured");
    return status != 0;
  }

  std::unique_ptr<Recording> record(std::function<void(Stream)> enqueue) override {
    const auto scope = context_.enter();
    return std::make_unique<Graph>(context_, capture(enqueue));
  }

 protected:
  // While any thread captures a graph, the driver refuses calls that might synchronise, and spoils
  // that capture. Loading code touches no stream, so it may opt out.
  class RelaxedCapture {
   public:
    RelaxedCapture() { api().exchange_capture_mode(&mode_); }
    RelaxedCapture(const RelaxedCapture&) = delete;
    ~RelaxedCapture() { api().exchange_capture_mode(&mode_); }

   private:
    int mode_ = kRelaxedCapture;
  };

  static const auto& api() { return Context::api(); }
  static void check(int result, std::string_view action) { Context::check(result, action); }
  auto enter() { return context_.enter(); }

 private:
  using Owned = std::unique_ptr<void, int (*)(void*)>;

  class Graph : public Recording {
   public:
    Graph(Context& context, Owned ready) : context_(context), ready_(std::move(ready)) {
      check(api().upload_graph(ready_.get(), nullptr), "upload a graph");
    }

    double replay() override {
      const auto scope = context_.enter();
      check(api().record_event(start_.get(), nullptr), "record an event");
      check(api().launch_graph(ready_.get(), nullptr), "launch a graph");
      check(api().record_event(end_.get(), nullptr), "record an event");
      check(api().wait_for_event(end_.get()), "run a graph");
      float milliseconds = 0;
      check(api().elapsed_time(&milliseconds, start_.get(), end_.get()), "time a graph");
      return milliseconds * 1000.0;
    }

   private:
    static Owned make_event() {
      void* event = nullptr;
      check(api().create_event(&event, 0), "make an event");
      return {event, api().destroy_event};
    }

    Context& context_;
    Owned ready_;
    Owned start_ = make_event();
    Owned end_ = make_event();
  };

  // Destructors call it. A GPU that can't be entered any more has nothing to take back.
  void give_back(int (*destroy)(void*), void* handle) noexcept {
    try {
      const auto scope = context_.enter();
      destroy(handle);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  Owned capture(const std::function<void(Stream)>& enqueue) {
    const Owned stream(create_stream(), api().destroy_stream);
    check(api().begin_capture(stream.get(), kThreadLocalCapture), "begin a graph");
    void* graph = nullptr;
    try {
      enqueue(stream.get());
    } catch (...) {
      if (api().end_capture(stream.get(), &graph) == 0) api().destroy_graph(graph);
      throw;
    }
    check(api().end_capture(stream.get(), &graph), "finish a graph");
    const Owned graph_owner(graph, api().destroy_graph);
    void* ready = nullptr;
    check(api().instantiate(&ready, graph, 0), "instantiate a graph");
    return {ready, api().destroy_instance};
  }

  Context context_;
};

}  // namespace isobit::runtime
