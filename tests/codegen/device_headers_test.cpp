// Each header under templates/device compiles by itself, with every compiler that it is for.
#include "codegen/toolchains/device_headers.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "codegen/toolchains/amd_tools.h"
#include "codegen/toolchains/nvidia_tools.h"
#include "support/error.h"
#include "support/thread_pool.h"

namespace isobit::codegen {
namespace {

std::string including(std::string_view name) { return fmt::format("#include \"{}\"\n", name); }

// Whether the header includes that one, not counting what intrinsics.cuh chooses.
bool needs(std::string_view header, std::string_view other) {
  bool found = false;
  with_headers(including(header), [&](std::string_view name) {
    found |= name == other;
    return name == "intrinsics.cuh" ? std::string() : device_header(name);
  });
  return found;
}

void compile_each(std::string_view foreign, FunctionRef<std::string()> version,
                  FunctionRef<void(const std::string&)> compile) {
  try {
    version();
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  std::vector<const char*> names = device_headers().names;
  std::erase_if(names, [&](const char* name) { return needs(name, foreign); });
  EXPECT_GT(names.size(), 15);
  parallel_for(std::ssize(names), [&](int64_t i) {
    // Twice, as parts include one another's headers.
    EXPECT_NO_THROW(compile(including(names[i]) + including(names[i]))) << names[i];
  });
}

TEST(DeviceHeaders, CompileAloneWithNvrtc) {
  compile_each(
      "intrinsics/hip.cuh", [] { return nvrtc_version(); },
      [](const std::string& source) {
        compile_cuda(source, find_target("sm_90a"), {"--std=c++17"});
      });
}

TEST(DeviceHeaders, CompileAloneWithHiprtc) {
  compile_each(
      "intrinsics/cuda.cuh", [] { return hiprtc_version(); },
      [](const std::string& source) {
        compile_hip(source, find_target("gfx942"), {"-std=c++17"});
      });
}

TEST(DeviceHeaders, AListingHoldsEachOnce) {
  const std::string text = with_headers(including("loops/mma.cuh") + including("sinks/store.cuh"),
                                        [](std::string_view name) { return device_header(name); });
  EXPECT_EQ(text.find("#include"), std::string::npos);
  EXPECT_NE(text.find("class StoreSink"), std::string::npos);
  EXPECT_EQ(text.find("class StoreSink"), text.rfind("class StoreSink"));
}

}  // namespace
}  // namespace isobit::codegen
