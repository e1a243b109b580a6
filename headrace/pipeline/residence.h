// Brings a model's state to where the plan wants it: to its process, onto its device and, for a
// model that was built with no values, out of a checkpoint.
#pragma once

#include "headrace/pipeline/distributed/holdings.h"
#include "headrace/pipeline/placement.h"

namespace headrace::pipeline {

class Residence {
 public:
  /// Refers to both. `crew` may be null.
  Residence(const Settings& settings, Crew* crew) : settings_(settings), crew_(crew) {}

  /// Before a capture, which may read the buffers.
  void take_in_buffers(const Call& call);
  /// For each call, since the caller may have moved or replaced a tensor. `homes` is empty if the
  /// model stays on its devices.
  void settle(const Call& call, const Plan& plan, Homes homes);

  /// Whether that has happened once, on every rank.
  [[nodiscard]] bool is_settled() const { return is_settled_; }
  [[nodiscard]] const Holdings& holdings() const { return holdings_; }
  [[nodiscard]] bool holds(const std::string& name) const {
    return crew_ == nullptr || holdings_.holds(crew_->rank(), name);
  }

 private:
  const Settings& settings_;
  Crew* crew_;
  Holdings holdings_;
  bool is_settled_ = false;
};

}  // namespace headrace::pipeline
