// Tells a rank which forwards it can start without overflowing or locking up its memory.
#pragma once

#include <vector>

#include "headrace/schedule/accounting.h"
#include "headrace/schedule/costs.h"

namespace headrace::schedule {

/// One rank's memory, for lanes that take their micro-batches in order.
///
/// The lead is the oldest micro-batch with a forward still to run here. Younger ones must leave it
/// room for all of the rank's stages. The oldest micro-batch of the whole pipeline can then always
/// advance, which rules out deadlock.
class Ledger {
 public:
  /// `stages` are the rank's, in rising order. Keeps a reference to `costs`.
  Ledger(std::vector<int> stages, const Costs& costs, double limit);

  [[nodiscard]] bool spares_the_lead(const Action& forward) const {
    return forward.microbatch == lead_ || within(claimed_ + memory_of(forward.stage), limit_);
  }
  [[nodiscard]] bool has_room(const Action& forward) const {
    return within(held_ + memory_of(forward.stage), limit_);
  }

  void record(const Action& action);

 private:
  [[nodiscard]] double memory_of(int stage) const { return costs_->stages[stage].memory; }
  void pass_the_lead_on();

  std::vector<int> stages_;
  const Costs* costs_;
  double limit_;
  /// For each of `stages_`, the forwards that it has run.
  std::vector<int> forwards_;
  int lead_ = 0;
  double held_ = 0;
  /// All that the lead needs, plus what younger micro-batches hold.
  double claimed_ = 0;
};

}  // namespace headrace::schedule
