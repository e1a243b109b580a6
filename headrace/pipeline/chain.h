// A model as eager stages see it, whatever its language: layers that run in turn. Internal, though
// `Pipeline`'s constructor needs it in a header.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "headrace/pipeline/skip.h"

namespace headrace::detail {

using Tensors = std::vector<at::Tensor>;
using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// What a layer returned, taken apart.
struct Value {
  Tensors tensors;
  /// What the front end needs to put it together again. Null for a call's own arguments.
  std::shared_ptr<const void> structure;
};

struct Layer {
  std::string name;
  NamedTensors parameters;  // under the model's own names
  std::vector<Skips> skips;
  /// As they are now, under the model's own names. Empty if it has none.
  std::function<NamedTensors()> buffers;
  /// Makes a name stand for another tensor. Empty where a layer cannot do that itself.
  std::function<void(const std::string&, const at::Tensor&)> rebind_buffer;
};

/// What some code may do. It can count the rows only if it does the first two, in any of its
/// passes.
struct CodeTraits {
  bool measures = true;        // a tensor
  bool computes = true;        // with a number, or branches on one
  bool has_threshold = false;  // it branches on which of two numbers is the larger
  bool has_counter = false;
};

/// Ranks call its functions at the same time, and a backward pass may do so after the call.
struct Chain {
  std::vector<Layer> layers;
  size_t targets = 0;  // how many of the call's tensors, at the end, are for the loss
  /// The layers from `begin` to before `end`.
  std::function<Value(size_t begin, size_t end, Value input)> run;
  /// If set, the tensors in those layers' attributes, other than parameters and buffers.
  std::function<NamedTensors(size_t begin, size_t end)> attributes;
  /// If set, notes what those layers' attributes and their containers hold now.
  std::function<void(size_t begin, size_t end)> watch;
  /// After that, names one that has changed in more than its tensors, or is empty.
  std::function<std::string(size_t begin)> changed;
  /// If set, returns what puts those layers' attributes and their containers back as they are now.
  std::function<std::function<void()>(size_t begin, size_t end)> save_attributes;
  /// If set, calls a function that runs some layers, forward or backward, and tells of their code.
  std::function<CodeTraits(const std::function<void()>&)> watch_code;
  /// The loss, or a sum and a count.
  std::function<Tensors(Value output, Tensors targets)> loss;
  /// A value's structure as bytes for another process, and back. The first may throw.
  std::function<std::string(const std::shared_ptr<const void>&)> write_structure;
  std::function<std::shared_ptr<const void>(const std::string&)> read_structure;
  /// If set, each rank's thread holds its result while it runs the layers, forward or backward.
  std::function<std::shared_ptr<void>()> attach_thread;
};

}  // namespace headrace::detail
