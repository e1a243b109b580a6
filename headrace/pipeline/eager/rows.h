// Follows the rows of a micro-batch through the operators that eager stages run, by the dimension
// rules, to find whether its layers compute what they would on the whole batch.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "headrace/graph/graph.h"
#include "headrace/pipeline/chain.h"
#include "headrace/pipeline/eager/dry_run.h"
#include "headrace/pipeline/outputs.h"
#include "headrace/schedule/schedule.h"
#include "headrace/shard/split.h"

namespace headrace::pipeline {

/// Throws the error after which the batch may run again, as one micro-batch.
[[noreturn]] void refuse_mixing(const std::string& cause);

/// That cause, if `error` is such a one, whichever rank has thrown it.
std::optional<std::string> mixing_in(const std::exception& error);

/// What a tensor has to do with the batch.
struct RowNote {
  enum class Kind : std::uint8_t {
    fixed,      // nothing
    uniform,    // nor this, which is the same for any row
    positions,  // 0, 1, 2...
    noise,      // random numbers, which are right if each row gets its own
    rows,       // each row, or each selected one, has a part of it
    indices,    // the same, and it holds their places in the micro-batch
    unlocated,  // it has too few rows to show where they are
    mixed,
  };
  Kind kind = Kind::fixed;
  int64_t dim = 0;  // these three for rows and indices
  int64_t inner = 1;
  int64_t count = 0;
};

/// What the micro-batches of one call share. Any thread may use it.
class RowRegistry {
 public:
  RowRegistry() = default;
  explicit RowRegistry(const detail::Chain& chain);

  /// Throws if an earlier stage or micro-batch has computed the tensor from its rows.
  void check_reads(const at::Tensor& tensor);

  // Once the stages have run:

  /// Whether one has computed with a number, or taken a branch, that might come from the number of
  /// rows.
  [[nodiscard]] bool may_count_rows() const;
  /// Whether a tensor that follows the rows is still alive, as one that a hook has kept is.
  [[nodiscard]] bool keeps_rows() const;
  /// This one is for the whole batch, whose stages must call what they did for the micro-batches.
  void expect_runs_of(const RowRegistry& microbatches);
  /// Before another backward pass of the batch, which may rightly run other code.
  void forget_backward() { backward_numbers_.clear(); }

 private:
  friend class RowTracker;
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // keeps its address from being reused
    bool follows_rows = false;
    uint64_t digest = 0;  // of the numbers that it was made from
  };
  struct Run {
    int64_t rows = 0;
    uint64_t numbers = 0;
    uint64_t calls = 0;
    uint64_t sizes = 0;  // of the operands, for one row
    bool selects = false;
    bool selects_nothing = false;  // somewhere, for which its code may rightly call less
    bool may_count = false;
  };

  bool has_weight_like(const at::Tensor& tensor);

  std::mutex mutex_;
  std::unordered_map<const void*, Entry> entries_;
  std::unordered_set<const void*> read_;  // the storages of other operands that have no rows
  std::set<std::vector<int64_t>> weight_shapes_;  // of all such operands that require grad
  std::map<int, Run> first_runs_;                 // by stage
  std::map<std::tuple<int, Pass, int64_t>, uint64_t> backward_numbers_;  // by stage and rows too
  std::unordered_set<const void*> parameters_;                           // their storages
  std::unordered_set<const void*> state_;                                // as in `CallDigest`
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> received_;
  bool is_whole_batch_ = false;
};

/// For one micro-batch in one stage.
class RowTracker {
 public:
  /// One for a backward pass has a registry of its own, and takes that of the `forward` one.
  RowTracker(RowRegistry& registry, int stage, int64_t rows, RowRegistry* forward = nullptr)
      : registry_(registry),
        forward_(forward),
        stage_(stage),
        run_{.rows = rows},
        calls_(registry.state_) {}

  /// An input of the stage.
  void admit(const at::Tensor& tensor, const RowNote& note);
  /// Has `proceed` call the operator.
  void observe(const graph::Operator& op, graph::Stack& stack, dispatch::Proceed proceed);
  /// The same for the model's own code in a backward pass, such as a hook. Nothing says where a
  /// gradient has its rows, so it takes them to come first in a tensor that has as many.
  void observe_gradient(const graph::Operator& op, graph::Stack& stack, dispatch::Proceed proceed);
  /// Whether the stage has computed the tensor from its rows.
  bool follows(const at::Tensor& tensor);
  /// For an output of the stage.
  RowNote note_of(const at::Tensor& tensor);

  /// The layers' code may have done with the number of rows what no operator shows.
  void suspect_counting() { run_.may_count = true; }

  /// Throws if the rows have been mixed.
  void check() const;
  /// Also throws if another micro-batch has made this stage compute otherwise.
  void finish();
  /// The same for a backward pass.
  void finish_backward(Pass pass);

 private:
  struct Region {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t begin = 0;  // bytes
    int64_t end = 0;
    RowNote::Kind kind = RowNote::Kind::fixed;
    int64_t step = 0;  // from one row to the next
    int64_t count = 0;
    std::string cause;  // if it is mixed
  };
  struct Operand {
    at::Tensor tensor;
    RowNote note;
    std::string cause;
  };
  using Operands = std::vector<Operand>;

  Operand find(const at::Tensor& tensor);
  void add_region(const at::Tensor& tensor, const RowNote& note);
  void follow(const graph::Operator& op, graph::Stack& stack, dispatch::Proceed proceed);
  void assign(const at::Tensor& tensor, const RowNote& note, std::string cause = {});
  /// Of the operands that do not follow this micro-batch's rows. Returns their numbers' digest.
  uint64_t check_fixed(const graph::Operator& op, const graph::Stack& arguments,
                       const Operands& operands);
  void follow_rows(const graph::Operator& op, const graph::Stack& arguments,
                   const Operands& operands, const graph::Tensors& results, uint64_t digest);
  void follow_fixed(const graph::Operator& op, const graph::Stack& arguments,
                    const Operands& operands, const graph::Tensors& results, uint64_t digest);
  bool follow_selection(const graph::Operator& op, const graph::Stack& arguments,
                        const Operands& operands, const graph::Tensors& results);
  bool follow_rule(const graph::Operator& op, const graph::Stack& arguments,
                   const Operands& operands, const graph::Tensors& results);
  [[nodiscard]] bool makes_uniform_rows(const graph::Operator& op, const graph::Stack& arguments,
                                        const Operands& operands) const;
  bool observe_composite(graph::Stack& stack, dispatch::Proceed proceed);
  void observe_view(const graph::Operator& op, const graph::Stack& stack,
                    dispatch::Proceed proceed);
  void check_writes(const graph::Operator& op, const graph::Stack& arguments);
  void observe_gradient_view(const graph::Operator& op, const graph::Stack& stack,
                             dispatch::Proceed proceed);
  void note_numbers(const graph::Operator& op, const graph::Stack& arguments);
  bool is_weight_gradient(const at::Tensor& tensor);
  void check_rows_stay_apart(const Operands& operands, const at::Tensor& rows,
                             const Operand& result);
  void refuse(std::string cause);
  [[noreturn]] static void fail_to_repeat(std::string_view code);

  RowRegistry& registry_;
  RowRegistry* forward_;
  int stage_;
  RowRegistry::Run run_;
  CallDigest calls_;
  int depth_ = 0;  // of the operators that are running
  shard::Axes axes_;
  bool is_in_composite_ = false;
  std::unordered_multimap<const void*, Region> regions_;
  // In a backward pass, the storages of the micro-batch's terms of weights' gradients.
  std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>> terms_;
  uint64_t gradient_numbers_ = 0;  // a digest of those that gradients have met
  std::string cause_;
};

}  // namespace headrace::pipeline
