// isobit replay: recomputes served requests on the CPU, and compares their log-probabilities.

#include "command.h"
#include "python.h"

namespace isobit::cli {
namespace {

ExitStatus replay(const Arguments& arguments) {
  continue_in_python({"replay", arguments.text("MODEL"), arguments.text("RECORDS"),
                      arguments.text("--target"), arguments.text("--dtype")});
}

const Registration kReplay({
    "replay",
    "Recompute served requests on the CPU, and compare every log-probability",
    {{"MODEL", "PATH", "A folder with config.json and safetensors files, or a Hub name",
      Option::Required},
     {"RECORDS", "FILE.jsonl", "The requests' tokens and log-probabilities", Option::Required},
     {"--target", "NAME", "What served them, such as sm_90a or host", Option::Required},
     {"--dtype", "DTYPE", "bf16 or f16, as it was served (f16 only if the config says so)"}},
    replay,
});

}  // namespace
}  // namespace isobit::cli
