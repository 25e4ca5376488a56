// What the compiler hands to the runtime: a list of launches, and how to get the code of each.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "language/ir.h"

namespace isobit::codegen {

struct Code {
  enum Format { Ptx, Cubin, Hsaco, HostObject, EmulatedSource } format = Ptx;
  std::string bytes;
};

// The readable stages of a compilation. The MLIR route has no Source, and templates no Mlir or
// Llvm.
enum class Listing { Mlir, Source, Llvm, Ptx };

// A module with one function. Making a Unit is cheap; its functions do the work, on any thread.
struct Unit {
  std::string symbol;
  // Text that decides the code, given the compiler: target, flags, source or IR, layouts, knobs.
  // Bundles are keyed by it; the disk cache by it and compiler_version().
  std::string identity;
  std::function<std::string()> compiler_version;
  std::function<Code()> compile;
  std::function<std::string(Listing)> listing;  // Empty where the route has no such stage.
};

// A view of a tensor for the copy engine (TMA), with 128-byte swizzle and zeros out of bounds.
struct TensorMap {
  // Positions start, start + step, ... of one of the tensor's axes. Other axes stay at 0.
  struct Axis {
    int axis = 0;
    int64_t start = 0;
    int64_t step = 1;
    language::NodeId extent = 0;
    int box = 1;
  };
  language::TensorId tensor = 0;
  std::vector<Axis> axes;  // Innermost first.
};

// A TensorMap of one call's tensor, as a driver or the emulator takes it, innermost axis first.
struct ResolvedTensorMap {
  const char* base;
  int64_t element_bytes;
  int64_t rank;
  int64_t extents[5];
  int64_t strides[5];  // In bytes.
  int64_t box[5];
};

// A parameter of a launch. Each is 64 bits, except that a TensorMap is 128 bytes passed by value
// (under emulation: a pointer to a ResolvedTensorMap).
struct Argument {
  enum Kind {
    Pointer,    // To tensor `index`.
    Stride,     // Of tensor `index` on `axis`, in elements.
    Size,       // Dyn size `index`.
    TensorMap,  // The step's tensor_maps[index].
  } kind = Pointer;
  int index = 0;
  int axis = 0;

  friend bool operator==(const Argument&, const Argument&) = default;
};

// One launch, on a one-dimensional grid. overlap.h has the rules that let launches overlap.
struct Step {
  int stage = 0;
  Unit unit;
  std::vector<Argument> arguments;
  std::vector<TensorMap> tensor_maps;
  language::NodeId blocks = 0;  // An extent. The step is skipped when it is 0.
  int threads = 1;
  int shared_bytes = 0;         // Dynamic shared memory.
  int cluster = 1;              // Blocks in a cluster; the code declares it too.
  bool releases_first = false;  // It lets its successor start before it waits.
};

// The function of a host step, which runs the blocks in [first, last).
using HostFunction = void (*)(const uint64_t* arguments, int64_t first, int64_t last);

struct Executable {
  // The plan's program, with the steps' extents and scratch tensors added. Every Temporary is
  // compact, starts at a multiple of kTemporaryAlignment in the workspace, and starts out dirty.
  // Its requirements include the steps' own limits on dyn sizes.
  language::Program program;
  std::vector<Step> steps;
};

inline constexpr int kTemporaryAlignment = 128;

}  // namespace isobit::codegen
