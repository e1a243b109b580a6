// Remembers which ranks hold a parameter's trained values, beyond the life of the pipeline that
// trained it. Another pipeline of the same model would otherwise compute with stale copies.
#pragma once

#include <string>
#include <vector>

#include "headrace/runtime/holdings.h"

namespace headrace::runtime {

/// From now on, the values that count are those of these holders. Unless they `were_loaded`, the
/// other copies of a frozen parameter stay as good as they were. Views of those that go stale raise
/// an error from now on.
void mark_stale(const Coordinator& coordinator, const Holdings& holdings, bool were_loaded);

/// Their stale copies have given way to gathered values, which count until the next step
/// or until `outdate_gathered`.
void note_gathered(const std::vector<graph::NamedTensor>& state);
/// Views of what was gathered for it raise an error from now on, unless it still has that.
void outdate_gathered(const std::string& name, const at::Tensor& tensor);

/// Why this process's copy must not be read, or nothing.
std::string stale_error(const std::string& name, const at::Tensor& tensor);

/// Between a pipeline's calls, a stale copy has no data and raises that error. While this lives,
/// those among the tensors have their data again.
class StaleAccess {
 public:
  explicit StaleAccess(std::vector<graph::NamedTensor> tensors);
  StaleAccess(const StaleAccess&) = delete;
  StaleAccess& operator=(const StaleAccess&) = delete;
  ~StaleAccess();

 private:
  std::vector<graph::NamedTensor> tensors_;
};

/// Gives these holders the values that count, where another pipeline has ownership. If that had
/// other ranks, throws `ArgumentError` for a stale copy. `coordinator` may be null.
void refresh_stale(const std::string& caller, Coordinator* coordinator, const Holdings& holdings,
                   const std::vector<graph::NamedTensor>& state);

}  // namespace headrace::runtime
