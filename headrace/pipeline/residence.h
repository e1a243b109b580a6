// Brings a model's state to where the plan wants it: to its process, onto its device and, for a
// model that was built with no values, out of a checkpoint.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "headrace/checkpoint/weights.h"
#include "headrace/pipeline/distributed/copies.h"
#include "headrace/pipeline/placement.h"

namespace headrace::pipeline {

class Residence {
 public:
  /// Refers to both. `coordinator` may be null.
  Residence(const Settings& settings, Coordinator* coordinator)
      : settings_(settings), coordinator_(coordinator) {}

  /// Before a capture, which may read the buffers.
  void take_in_buffers(const Call& call);
  /// For each call, since the caller may have moved or replaced a tensor. `homes` is empty if the
  /// model stays on its devices.
  void settle(const Call& call, const Plan& plan, Homes homes, bool is_eager);
  /// Before a step or a load. Throws if that would leave old values where no read can be refused.
  void check_aliases(std::string_view caller, bool will_load) const;
  /// After a step or a load: the values that count are now those of this pipeline's holders.
  void take_custody(bool were_loaded) const;
  /// Those of them that this process holds.
  std::vector<graph::NamedTensor> held(std::string_view caller,
                                       std::vector<graph::NamedTensor> parameters);

  /// Marks what this process holds and saves. Before a plan, it reads all that `weights` has, so
  /// that those values never replace a checkpoint's.
  void share_out(const std::string& caller, std::vector<checkpoint::Entry>& entries);

  /// Whether `settle` has happened once, on every rank.
  [[nodiscard]] bool is_settled() const { return is_settled_; }
  [[nodiscard]] const Holdings& holdings() const { return holdings_; }
  [[nodiscard]] bool holds(const std::string& name) const {
    return coordinator_ == nullptr || holdings_.holds(coordinator_->rank(), name);
  }

 private:
  void open_weights(const std::vector<checkpoint::Entry>& entries);
  void read_weights(const std::vector<graph::NamedTensor>& state, const Homes& homes);

  const Settings& settings_;
  Coordinator* coordinator_;
  Holdings holdings_;
  bool is_settled_ = false;
  std::optional<checkpoint::Weights> weights_;
  /// What `weights` has and this process has not read, by tensor. Nothing until it is opened.
  std::optional<std::unordered_map<const void*, checkpoint::Entry>> unread_;
};

}  // namespace headrace::pipeline
