// An optimizer's options and state as JSON, with its tensors kept elsewhere under names.
#pragma once

#include <functional>
#include <string>

#include "headrace/checkpoint/json.h"
#include "headrace/checkpoint/optimizer.h"

namespace headrace::checkpoint {

/// Is offered a name, and returns the one under which it has kept the tensor.
using KeepTensor = std::function<std::string(std::string name, const at::Tensor& tensor)>;
/// `field` is the key that the tensor is under, at whatever depth.
using FetchTensor = std::function<at::Tensor(const std::string& name, const std::string& field)>;

/// A tensor is offered the name `prefix/key`.
Json encode_fields(const Fields& fields, const std::string& prefix, const KeepTensor& keep);

/// Throws as `Json`'s accessors do.
Fields decode_fields(const Json& fields, const FetchTensor& fetch);

}  // namespace headrace::checkpoint
