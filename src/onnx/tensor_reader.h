// Reads the tensors of a model, from its file or from those beside it.
#pragma once

#include "onnx/tensor.h"
#include "onnx/wire.h"
#include "os/input_file.h"

namespace headrace::onnx {

struct StoredTensor {
  std::string_view name;
  int64_t type_code = 0;
  Tensor tensor;  // Null if we have no such dtype.
};

// A TensorProto in `file`, which is the model at `path`. Throws Error if its data and its shape disagree.
StoredTensor read_tensor(Message message, os::InputFile& file, const std::filesystem::path& path);

}  // namespace headrace::onnx
