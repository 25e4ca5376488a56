#include "runtime/cuda_graph.h"

namespace isobit::runtime::cuda {
namespace {

using Owned = std::unique_ptr<void, Result (*)(Handle)>;

Owned make_event() {
  Handle event = nullptr;
  check(driver().create_event(&event, 0), "make an event");
  return {event, driver().destroy_event};
}

Owned capture(const std::function<void(Stream)>& enqueue) {
  const Driver& api = driver();
  Handle stream = nullptr;
  check(api.create_stream(&stream, kNonBlockingStream), "make a stream");
  const Owned stream_owner(stream, api.destroy_stream);
  check(api.begin_capture(stream, kThreadLocalCapture), "begin a graph");
  Handle graph = nullptr;
  try {
    enqueue(stream);
  } catch (...) {
    if (api.end_capture(stream, &graph) == 0) api.destroy_graph(graph);
    throw;
  }
  check(api.end_capture(stream, &graph), "finish a graph");
  const Owned graph_owner(graph, api.destroy_graph);
  Handle ready = nullptr;
  check(api.instantiate(&ready, graph, 0), "instantiate a graph");
  return {ready, api.destroy_instance};
}

class Graph : public Recording {
 public:
  Graph(Handle context, Owned ready) : context_(context), ready_(std::move(ready)) {
    check(driver().upload_graph(ready_.get(), nullptr), "upload a graph");
  }

  double replay() override {
    const Driver& api = driver();
    const ContextScope scope(context_);
    check(api.record_event(start_.get(), nullptr), "record an event");
    check(api.launch_graph(ready_.get(), nullptr), "launch a graph");
    check(api.record_event(end_.get(), nullptr), "record an event");
    check(api.wait_for_event(end_.get()), "run a graph");
    float milliseconds = 0;
    check(api.elapsed_time(&milliseconds, start_.get(), end_.get()), "time a graph");
    return milliseconds * 1000.0;
  }

 private:
  Handle context_;
  Owned ready_;
  Owned start_ = make_event();
  Owned end_ = make_event();
};

}  // namespace

std::unique_ptr<Recording> record_graph(Handle context,
                                        const std::function<void(Stream)>& enqueue) {
  const ContextScope scope(context);
  return std::make_unique<Graph>(context, capture(enqueue));
}

}  // namespace isobit::runtime::cuda
