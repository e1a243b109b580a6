// Follows a capture's forward pass, to find the model's own tensors that cross its `pipe_split()`
// markers. A cut's edges will not do for that: they carry whole buffers, and no history.
#pragma once

#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "headrace/graph/recorder.h"

namespace headrace::graph {

class Seams final : public ForwardObserver {
 public:
  /// The stage that the model's arguments come from.
  static constexpr int kCaller = -1;

  struct Crossing {
    const void* identity = nullptr;
    Ref ref;
    int stage = kCaller;  // that made it
    size_t index = 0;     // among that stage's outputs, or the model's arguments
    at::Tensor history;   // as `dispatch::history_of` gives it
    /// For a view of all of a contiguous tensor. A write to the view sends its gradient there.
    at::Tensor base_history;
  };

  /// It has at least one operator, unless the model has none.
  struct Stage {
    NodeId first_node = 0;
    size_t first_guard = 0;
    std::vector<Crossing> inputs;  // both in the order of their first use
    std::vector<Crossing> outputs;
    std::set<std::string> state;  // what it reads
    std::set<std::string> marks;
  };

  /// Watches `recorder` for as long as it lives. The inputs of stage `focus` get a history if
  /// their counterparts in `given` require grad.
  Seams(Recorder& recorder, const Subject& subject, int focus, Tensors given);
  ~Seams() override;

  void observe(const Stack& stack, dispatch::Proceed proceed) override;
  void read(const at::Tensor& tensor) override;
  void mark(const std::string& name) override;

  /// Each of the model's outputs becomes an output of the stage that made it.
  std::vector<Stage> finish(const Tensors& outputs);

 private:
  struct Birth {
    dispatch::WeakTensor tensor;  // keeps its address from being reused
    int stage = kCaller;
  };

  [[nodiscard]] int current() const { return static_cast<int>(stages_.size()) - 1; }
  [[nodiscard]] bool is_followed(const at::Tensor& tensor) const;
  void begin_operator();
  void note_operand(const at::Tensor& tensor);
  std::optional<Crossing> locate(const at::Tensor& tensor);
  void hand_over(Crossing& crossing, const at::Tensor& tensor);

  Recorder& recorder_;
  int focus_;
  Tensors given_;
  std::unordered_set<const void*> state_storages_;
  std::unordered_map<const void*, Birth> births_;
  std::vector<Stage> stages_{1};
  std::set<std::string> marks_;  // since the last operator
  bool has_operator_ = false;
  bool is_at_marker_ = false;
  bool is_in_operator_ = false;
};

}  // namespace headrace::graph
