// What the micro-batches of one call in eager stages share: which tensors have come from their
// rows, and what each stage has computed with, which must be the same for all of them.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "headrace/pipeline/chain.h"
#include "headrace/pipeline/eager/rollback.h"
#include "headrace/schedule/schedule.h"

namespace headrace::pipeline {

/// Throws the error after which the batch may run again, as one micro-batch.
[[noreturn]] void refuse_mixing(const std::string& cause);

/// That cause, if `error` is such a one, whichever rank has thrown it.
std::optional<std::string> mixing_in(const std::exception& error);

inline constexpr std::string_view kForeignRead =
    "a tensor from another stage or micro-batch is read";

/// Any thread may use it.
class RowRegistry {
 public:
  RowRegistry() = default;
  /// If it `allows_mixing`, the call has one micro-batch, and is only compared with other runs.
  RowRegistry(const detail::Chain& chain, bool allows_mixing);

  [[nodiscard]] bool allows_mixing() const { return allows_mixing_; }
  /// Throws if an earlier stage or micro-batch has computed the tensor from its rows.
  void check_reads(const at::Tensor& tensor);

  // Once the stages have run:

  /// Whether one has computed with a number, or taken a branch, that might come from the number of
  /// rows.
  [[nodiscard]] bool may_count_rows() const;
  /// Whether a tensor that follows the rows is still alive, as one that a hook has kept is.
  [[nodiscard]] bool keeps_rows() const;
  /// This one is for another run of the same layers, which must compute with the same numbers.
  void expect_runs_of(const RowRegistry& earlier);
  /// Before a backward pass that may rightly run other code than the last.
  void forget_backward() { backward_runs_.clear(); }

  Rollback rollback;
  /// Its cotangents are made up, so a backward pass that would read a value throws as for mixing.
  bool has_made_up_cotangents = false;

 private:
  friend class RowTracker;
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // keeps its address from being reused
    bool follows_rows = false;
    uint64_t digest = 0;  // of the numbers that it was made from
  };
  using Entries = std::unordered_map<const void*, Entry>;
  /// One pass of one micro-batch in one stage.
  struct Run {
    int64_t rows = 0;
    uint64_t numbers = 0;
    uint64_t calls = 0;
    uint64_t sizes = 0;   // of the operands, for one row
    std::string outputs;  // their checksums, if it allows mixing
    int writes = 0;       // to tensors that outlive the call
    bool selects = false;
    bool selects_nothing = false;  // somewhere, for which its code may rightly call less
    bool may_count = false;
    bool reads_earlier_run = false;
  };

  bool has_weight_like(const at::Tensor& tensor);
  bool has_weight_of_size(int64_t elements);
  /// Both throw if the stage has computed otherwise in its first run.
  void compare_forward(int stage, const Run& run);
  void compare_backward(int stage, Pass pass, const Run& run);
  /// Takes over the tensors that such a pass has made, and that are still alive.
  void keep_results(int stage, Pass pass, const RowRegistry& backward);
  [[nodiscard]] bool may_differ(const Run& first, const Run& run) const;

  std::mutex mutex_;
  Entries entries_;
  Entries earlier_run_;                                     // what that has left
  std::map<std::pair<int, Pass>, Entries> left_gradients_;  // what backward passes have
  std::unordered_set<const void*> read_;  // the storages of other operands that have no rows
  std::set<std::vector<int64_t>> weight_shapes_;  // of all such operands that require grad
  std::map<int, Run> first_runs_;                 // by stage
  std::map<std::pair<int, Pass>, Run> backward_runs_;
  std::unordered_set<const void*> parameters_;  // their storages
  std::unordered_set<const void*> state_;       // as in `CallDigest`
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> received_;
  bool allows_mixing_ = false;
  bool follows_other_run_ = false;
};

}  // namespace headrace::pipeline
