// Which ranks hold which parameters, where each process has a model of its own. A holder's copy is
// up to date and gets the whole gradient. Every other rank's is stale, or on the meta device.
#pragma once

#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

#include "headrace/graph/relocation.h"
#include "headrace/pipeline/distributed/crew.h"
#include "headrace/pipeline/plan.h"

namespace headrace::pipeline {

class Holdings {
 public:
  /// Every rank holds everything.
  Holdings() = default;
  /// A parameter is held where the plan reads it or one that shares its memory. One that no stage
  /// reads goes with its neighbour. All else, buffers too, is held by every rank.
  Holdings(const Plan& plan, const graph::Subject& subject);

  [[nodiscard]] bool holds(int rank, const std::string& name) const;
  [[nodiscard]] int first_holder(const std::string& name) const;

 private:
  std::unordered_map<std::string, std::vector<int>> ranks_;  // each in order
};

/// Gives each holder the values of the first replica's first holder, and each shard the first one's
/// values of what is not sharded.
void even_out(Crew& crew, const Holdings& holdings, const std::vector<graph::NamedTensor>& state);

/// While it lives, ranks have up-to-date copies of parameters that they do not hold.
class Loan {
 public:
  struct Need {
    size_t entry = 0;  // of the state
    int rank = 0;

    auto operator<=>(const Need&) const = default;
  };

  Loan() = default;
  /// All ranks of the pipeline pass the same needs. Those of a holder are met already.
  Loan(Crew& crew, const Holdings& holdings, const std::vector<graph::NamedTensor>& state,
       std::vector<Need> needs);

 private:
  std::deque<graph::Swap> swaps_;
};

/// After a call: gives each buffer that some rank has `written` the contents that it has on the
/// first that did. With `is_alike`, the ranks of one pipeline have all written the same.
void share_buffers(Crew& crew, std::vector<graph::NamedTensor> written, bool is_alike,
                   const std::vector<graph::NamedTensor>& state);

}  // namespace headrace::pipeline
