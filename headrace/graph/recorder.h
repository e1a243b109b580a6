// Turns intercepted operators into nodes, and reads of their values into guards.
#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <string>
#include <vector>

#include "headrace/dispatch/random.h"
#include "headrace/graph/capture.h"
#include "headrace/graph/interpreter.h"
#include "headrace/graph/memory.h"
#include "headrace/graph/shapes.h"

namespace headrace::graph {

/// Sees the model's forward pass as the recorder does.
class Onlooker {
 public:
  Onlooker() = default;
  Onlooker(const Onlooker&) = delete;
  Onlooker& operator=(const Onlooker&) = delete;
  virtual ~Onlooker() = default;

  /// `stack` holds an operator's arguments, and after `proceed` its results.
  virtual void observe(const Stack& stack, dispatch::Proceed proceed) = 0;
  /// The model asks for the tensor's contents.
  virtual void read(const at::Tensor& tensor) = 0;
  virtual void mark(const std::string& name) = 0;
};

class Recorder : public dispatch::Handler {
 public:
  /// `input` gives the real tensor behind a source.
  Recorder(Capture& capture, std::function<at::Tensor(const Source&)> input, uint64_t seed);

  /// The one that is recording on this thread, or null.
  static Recorder* current();

  void observe(const Operator& op, Stack& stack, c10::function_ref<void()> proceed) override;
  void call(const Operator& op, Stack& stack) override;

  void mark(std::string name);
  /// From here on, nodes belong to the backward pass.
  void begin_backward() { backward_ = true; }
  /// Guards on the contents that it returns.
  at::Tensor reveal(const at::Tensor& tensor, const std::string& reason);
  /// Throws the first refusal again, since the model may have caught it.
  void rethrow_refusal() const;

  void add_statistics(const Statistics& statistics) { capture_.statistics.push_back(statistics); }

  /// As in `Subject`.
  void count_sharded_targets(bool counts) { counts_sharded_targets_ = counts; }

  /// Null for none.
  void set_onlooker(Onlooker* onlooker) { onlooker_ = onlooker; }

  [[nodiscard]] const Capture& capture() const { return capture_; }
  Memory& memory() { return memory_; }
  Evaluator& evaluator() { return evaluator_; }
  [[nodiscard]] const Graph& graph() const { return capture_.graph; }
  /// By the value of their result.
  [[nodiscard]] const auto& losses() const { return losses_; }

 private:
  void remembering_refusal(c10::function_ref<void()> action);
  void note_loss(const LossCall<at::Tensor>& call, const at::Tensor& result);

  void call_on_metadata(const Operator& op, Stack& stack);
  void call_read(const Operator& op, Stack& stack);
  void record(const Operator& op, Stack& stack, bool has_effect);

  bool is_known(const at::Tensor& tensor);
  Shapes infer(const Operator& op, const Stack& arguments, bool& guard_results);
  Argument make_argument(const Operator& op, size_t index, const c10::IValue& value);
  void add_writes(Node& node, const Tensors& operands, const Shapes& shapes);
  Stack add_results(Node& node, const Tensors& operands, const Shapes& shapes);
  int position();

  Capture& capture_;
  Memory memory_;
  Evaluator evaluator_;
  Onlooker* onlooker_ = nullptr;
  bool backward_ = false;
  bool counts_sharded_targets_ = false;
  std::exception_ptr refusal_;
  std::map<ValueId, LossCall<Ref>> losses_;
  /// For each forward node, the number that autograd would have given its next node.
  std::vector<uint64_t> sequence_;
  dispatch::RandomStreams streams_;
};

}  // namespace headrace::graph
