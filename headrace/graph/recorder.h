// Turns intercepted operators into nodes, and reads of their values into guards.
#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <vector>

#include "headrace/dispatch/random.h"
#include "headrace/graph/capture.h"
#include "headrace/graph/interpreter.h"
#include "headrace/graph/memory.h"
#include "headrace/graph/shapes.h"

namespace headrace::graph {

/// Sees the model's forward pass as the recorder does.
class ForwardObserver {
 public:
  ForwardObserver() = default;
  ForwardObserver(const ForwardObserver&) = delete;
  ForwardObserver& operator=(const ForwardObserver&) = delete;
  virtual ~ForwardObserver() = default;

  /// `stack` holds an operator's arguments, and after `proceed` its results.
  virtual void observe(const Stack& stack, dispatch::Proceed proceed) = 0;
  /// The model asks for the tensor's contents.
  virtual void read(const at::Tensor& tensor) = 0;
  virtual void mark(const std::string& name) = 0;
};

class Recorder : public dispatch::Handler {
 public:
  /// `input` gives the real tensor behind a source. Refers to the other three.
  Recorder(Trace& trace, const Subject& subject, const Tracing& tracing,
           std::function<at::Tensor(const Source&)> input);

  /// The one that is recording on this thread, or null.
  static Recorder* current();

  void observe(const Operator& op, Stack& stack, c10::function_ref<void()> proceed) override;
  void call(const Operator& op, Stack& stack) override;

  void mark(std::string name);
  /// From here on, nodes belong to the backward pass.
  void begin_backward();
  /// Guards on the contents that it returns.
  at::Tensor reveal(const at::Tensor& tensor, const std::string& reason);
  /// Throws the first refusal again, since the model may have caught it.
  void rethrow_refusal() const;

  void add_statistics(const Statistics& statistics) { capture_.statistics.push_back(statistics); }

  /// Null for none.
  void set_onlooker(ForwardObserver* observer) { observer_ = observer; }

  [[nodiscard]] const Capture& capture() const { return capture_; }
  Memory& memory() { return memory_; }
  Evaluator& evaluator() { return evaluator_; }
  [[nodiscard]] const Graph& graph() const { return capture_.graph; }
  /// The position in the forward pass of the operator that made autograd's node of that number.
  [[nodiscard]] int position_of(uint64_t sequence_number) const;

 private:
  void remembering_refusal(c10::function_ref<void()> action);

  void call_on_metadata(const Operator& op, Stack& stack);
  void call_read(const Operator& op, Stack& stack);
  void record(const Operator& op, Stack& stack, bool has_effect);

  bool is_known(const at::Tensor& tensor);
  void allow_read(ValueId value, const std::string& reason);
  void pin(const at::Tensor& tensor, const std::string& reason);
  void draw_now(const Node& node);
  const std::string* line_of(const Operator& op);
  SharedShapes infer(const Operator& op, const Stack& arguments, bool& guard_results);
  Argument make_argument(const Operator& op, size_t index, const c10::IValue& value);
  void add_writes(Node& node, const Tensors& operands, const Shapes& shapes);
  Stack add_results(Node& node, const Tensors& operands, const Shapes& shapes);
  int position();

  Trace& trace_;
  Capture& capture_;
  const Subject& subject_;
  const Tracing& tracing_;
  Memory memory_;
  Evaluator evaluator_;
  ForwardObserver* observer_ = nullptr;
  bool backward_ = false;
  int backward_position_ = 0;
  uint64_t first_nested_ = 0;  // among the numbers of autograd's nodes: made by the backward pass
  std::exception_ptr refusal_;
  /// For each forward node, the number that autograd would have given its next node.
  std::vector<uint64_t> sequence_;
  dispatch::RandomStreams streams_;
};

}  // namespace headrace::graph
