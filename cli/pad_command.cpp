// isobit pad: a copy of a checkpoint whose sizes divide by a number of GPUs.

#include "command.h"
#include "python.h"

namespace isobit::cli {
namespace {

ExitStatus pad(const Arguments& arguments) {
  continue_in_python({"pad", arguments.text("MODEL_DIR"), arguments.text("--out"),
                      std::to_string(arguments.count("--tp").value())});
}

const Registration kPad({
    "pad",
    "Zero-pad a checkpoint so that it splits over a number of GPUs",
    {{"MODEL_DIR", "PATH", "A folder with config.json and safetensors files, or a Hub name",
      Option::Required},
     {"--tp", "N", "The number of GPUs", Option::Required},
     {"--out", "OUT_DIR", "A new folder for the padded checkpoint", Option::Required}},
    pad,
});

}  // namespace
}  // namespace isobit::cli
