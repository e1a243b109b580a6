// What eager stages may do with parameters, where other processes hold some of them.
#pragma once

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/dispatch/interceptor.h"
#include "headrace/pipeline/distributed/coordinator.h"
#include "headrace/pipeline/distributed/holdings.h"

namespace headrace::pipeline {

/// For one call.
class ParameterAccess {
 public:
  ParameterAccess(const graph::Subject& subject, const Coordinator& coordinator,
                  const Holdings& holdings);

  /// Throws if an operator's arguments read what only other processes hold.
  void check_reads(const dispatch::Stack& arguments) const;
  /// Throws if a parameter of which they have copies has been written to since.
  void check_unwritten() const;

 private:
  std::unordered_map<const void*, std::string> absent_;         // names, by storage
  std::vector<std::pair<graph::NamedTensor, int64_t>> shared_;  // with their versions
};

}  // namespace headrace::pipeline
