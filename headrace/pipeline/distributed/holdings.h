// Which ranks hold which parameters, where each process has a model of its own. A holder's copy is
// up to date and gets the whole gradient. Every other rank's is stale, or on the meta device.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "headrace/graph/subject.h"
#include "headrace/pipeline/plan.h"

namespace headrace::pipeline {

class Holdings {
 public:
  /// Every rank holds everything.
  Holdings() = default;
  /// A parameter is held where the plan reads it or one that shares its memory. One that no stage
  /// reads goes with its neighbour. Buffers are held by every rank, but in eager stages those of
  /// the loss only by the last.
  Holdings(const Plan& plan, const graph::Subject& subject, bool is_eager);

  [[nodiscard]] bool holds(int rank, const std::string& name) const;
  [[nodiscard]] int first_holder(const std::string& name) const;
  /// In order.
  [[nodiscard]] const std::vector<int>& holders(const std::string& name) const;
  void assign(const std::string& name, std::vector<int> ranks) { ranks_[name] = std::move(ranks); }

  /// Those that were shared out, under their latest names.
  [[nodiscard]] const std::vector<graph::NamedTensor>& parameters() const { return parameters_; }
  /// Those of the model's buffers that shared a storage with one of them then.
  [[nodiscard]] const std::vector<graph::NamedTensor>& buffers() const { return buffers_; }
  /// Null for another tensor.
  [[nodiscard]] const graph::NamedTensor* find(const at::Tensor& tensor) const;
  /// Follows parameters that have been renamed. Throws `ArgumentError` for a new one.
  void follow(std::string_view caller, const std::vector<graph::NamedTensor>& parameters);

 private:
  std::vector<int> everyone_;
  std::unordered_map<std::string, std::vector<int>> ranks_;
  std::vector<graph::NamedTensor> parameters_;
  std::unordered_map<const void*, size_t> places_;  // among those
  std::vector<graph::NamedTensor> buffers_;
};

}  // namespace headrace::pipeline
