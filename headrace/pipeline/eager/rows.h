// Follows the rows of a micro-batch through the operators that eager stages run, by the dimension
// rules, to find whether its layers compute what they would on the whole batch.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/dispatch/random.h"
#include "headrace/graph/graph.h"
#include "headrace/pipeline/eager/dry_run.h"
#include "headrace/pipeline/eager/row_registry.h"
#include "headrace/pipeline/outputs.h"
#include "headrace/shard/split.h"

namespace headrace::pipeline {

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

/// What a backward pass needs of its micro-batch's forward pass in the stage.
struct ForwardRows {
  struct Shape {
    RowNote note;
    bool is_ambiguous = false;  // another tensor of that shape has its rows elsewhere
  };
  /// Of the tensors that follow the rows, by whether they hold integers and by their sizes. A
  /// gradient has the shape of its tensor, and nothing else says where its rows are.
  std::map<std::pair<bool, std::vector<int64_t>>, Shape> shapes;
  bool selects = false;
  bool selects_nothing = false;

  void add(const at::Tensor& tensor, const RowNote& note);
  /// Null if none has that shape.
  [[nodiscard]] const Shape* find(const at::Tensor& tensor) const;
};

/// For one micro-batch in one stage.
class RowTracker {
 public:
  RowTracker(RowRegistry& registry, int stage, int64_t rows)
      : registry_(registry), stage_(stage), run_{.rows = rows}, calls_(registry.state_) {}
  /// For a backward pass, which has a registry of its own. It refers to all three.
  RowTracker(RowRegistry& registry, int stage, Pass pass, int64_t rows, RowRegistry& forward,
             const ForwardRows& forward_rows);

  /// An input of the stage.
  void admit(const at::Tensor& tensor, const RowNote& note);
  /// Has `proceed` call the operator.
  void observe(const graph::Operator& op, graph::Stack& stack, dispatch::Proceed proceed);
  /// The same for the model's own code in a backward pass, such as a hook.
  void observe_gradient(const graph::Operator& op, graph::Stack& stack, dispatch::Proceed proceed);
  /// Whether the stage has computed the tensor from its rows.
  bool follows(const at::Tensor& tensor);
  /// For an output of the stage.
  RowNote note_of(const at::Tensor& tensor);
  /// All of them, or the loss.
  void note_outputs(const graph::Tensors& outputs);

  /// The layers' code may have done with the number of rows what no operator shows.
  void suspect_counting() { run_.may_count = true; }

  /// Throws if the rows have been mixed.
  void check() const;
  /// Also throws if another micro-batch has made this stage compute otherwise.
  void finish();
  /// The same for a backward pass.
  void finish_backward();
  /// Whether it has multiplied a gradient by a number, or the like.
  [[nodiscard]] bool has_gradient_numbers() const { return run_.may_count; }
  /// After `finish`: of its inputs' sizes, and of its calls with their numbers. No cache changes
  /// them.
  [[nodiscard]] std::pair<uint64_t, uint64_t> digests() const {
    return {input_sizes_, dispatch::mix_seed(run_.calls, call_numbers_)};
  }
  /// After `finish`.
  ForwardRows take_forward_rows();

 private:
  struct Region {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t begin = 0;  // bytes
    int64_t end = 0;
    RowNote::Kind kind = RowNote::Kind::fixed;
    int64_t step = 0;  // from one row to the next
    int64_t count = 0;
    bool was_resizable = false;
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
  void note_shape(const Operand& operand);
  void locate_gradient(const at::Tensor& tensor);
  void observe_gradient_view(const graph::Operator& op, const graph::Stack& stack,
                             dispatch::Proceed proceed);
  void check_gradient_effects(const graph::Operator& op, const graph::Stack& arguments,
                              const Operands& operands, bool has_gradients);
  void check_shapes(const graph::Operator& op, const Operands& operands);
  void check_terms(const graph::Operator& op, const graph::Stack& arguments,
                   const Operands& operands, const std::vector<bool>& is_term,
                   const Operand& result);
  void follow_carried(const Operands& operands, const Operand& result);
  void note_numbers(const graph::Operator& op, const graph::Stack& arguments);
  uint64_t forward_digest(const at::Tensor& tensor);
  bool is_weight_gradient(const at::Tensor& tensor);
  void check_rows_stay_apart(const Operands& operands, const at::Tensor& rows,
                             const Operand& result);
  void check_raw_memory();
  void refuse(std::string cause);
  [[nodiscard]] bool allows_mixing() const {
    return (forward_ != nullptr ? *forward_ : registry_).allows_mixing();
  }

  RowRegistry& registry_;
  RowRegistry* forward_ = nullptr;  // these two in a backward pass
  const ForwardRows* forward_rows_ = nullptr;
  int stage_;
  RowRegistry::Run run_;
  CallDigest calls_;
  ForwardRows own_rows_;      // in a forward pass
  uint64_t input_sizes_ = 0;  // two digests
  uint64_t call_numbers_ = 0;
  int depth_ = 0;  // of the operators that are running
  shard::Axes axes_;
  bool is_in_composite_ = false;
  std::unordered_multimap<const void*, Region> regions_;
  // In a backward pass, the storages of the micro-batch's terms of weights' gradients, and of what
  // has come from an earlier one's gradients.
  using Storages = std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>>;
  Storages terms_;
  Storages carried_;
  Pass pass_ = Pass::forward;
  uint64_t gradient_numbers_ = 0;  // a digest of those and the operators that gradients have met
  std::string cause_;
};

}  // namespace headrace::pipeline
