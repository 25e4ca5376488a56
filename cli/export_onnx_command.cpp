// isobit export-onnx: a checkpoint's decode step, as ONNX for phones.

#include "command.h"
#include "python.h"

namespace isobit::cli {
namespace {

ExitStatus export_onnx(const Arguments& arguments) {
  continue_in_python({"export-onnx", arguments.text("MODEL_DIR"), arguments.text("--out"),
                      std::to_string(arguments.count("--cache-len").value())});
}

const Registration kExportOnnx({
    "export-onnx",
    "Write one decode step of a Qwen or Llama checkpoint as ONNX",
    {{"MODEL_DIR", "PATH", "A folder with config.json and safetensors files, or a Hub name",
      Option::Required},
     {"--cache-len", "N", "The slots of the KV cache", Option::Required},
     {"--out", "FILE.onnx", "The graph. Its manifest goes beside it", Option::Required}},
    export_onnx,
});

}  // namespace
}  // namespace isobit::cli
