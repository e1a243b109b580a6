// The values for a model that was built without any.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/checkpoint/checkpoint.h"

namespace headrace::checkpoint {

/// A tensor that is read or computed when it is needed.
struct LazyTensor {
  at::Tensor outline;  // on the meta device
  std::function<at::Tensor()> read;
};

using LazyTensors = std::map<std::string, LazyTensor>;

/// A front end's own reading of the weights that a user has named, under the model's names. Nothing
/// leaves the files to be read as they are.
using Conversion = std::function<std::optional<LazyTensors>()>;

/// All that `Weights` would find at `path`.
LazyTensors stored_tensors(const std::filesystem::path& path);

/// An entry is found under any of its names. Failing that, the first part of a name may be absent
/// from the files, or present only there, as Hugging Face's base-model prefix is. Tensors that no
/// entry asks for are ignored. Any thread may call. A refusal is an `ArgumentError`.
class Weights {
 public:
  /// `path` is a checkpoint, a folder of safetensors files with or without Hugging Face's index, or
  /// one such file. Reads only headers, and keeps the files open.
  explicit Weights(const std::filesystem::path& path, const Conversion& conversion = nullptr);
  Weights(const Weights&) = delete;
  Weights& operator=(const Weights&) = delete;
  ~Weights();

  /// Refuses entries, held or not, that are missing or of another shape, or whose names fit only in
  /// ways that contradict each other. Reads no tensor.
  void check(const std::vector<Entry>& entries) const;

  [[nodiscard]] bool has(const Entry& entry) const;

  /// A new tensor on the CPU, with the entry's dtype and strides. Refuses one that lacks its
  /// checksum, if it has one, and tied names whose values differ.
  [[nodiscard]] at::Tensor read(const Entry& entry) const;

 private:
  friend LazyTensors stored_tensors(const std::filesystem::path& path);
  class Source;
  std::shared_ptr<const Source> source_;
};

}  // namespace headrace::checkpoint
