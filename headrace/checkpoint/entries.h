// Makes a model's entries, finds them, and gives them values.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/checkpoint/team.h"

namespace headrace::checkpoint {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Begins the names of a loss function's own tensors, which are kept apart from the model's.
inline constexpr std::string_view kLossPrefix = "loss_fn/";

/// One entry for each tensor, with all its names.
std::vector<Entry> entries_of(const NamedTensors& tensors, const NamedTensors& more = {});

/// The entries must outlive it.
class EntryFinder {
 public:
  explicit EntryFinder(const std::vector<Entry>& entries);

  /// Null for a tensor that is not among them.
  const Entry* operator()(const at::Tensor& tensor) const;

 private:
  std::unordered_map<const void*, const Entry*> entries_;
};

/// Copies in place, unseen by autograd. `to` may be expanded, or made in inference mode.
void overwrite(at::Tensor to, at::Tensor from);

/// `"a", "b", "c" and 4 more`.
std::string some_of(const std::vector<std::string>& names);

}  // namespace headrace::checkpoint
