// A compiled function, whatever its language: it captures and compiles what each call needs.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/compile/options.h"
#include "headrace/compile/report.h"
#include "headrace/dispatch/compiled_node.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/graph/subject.h"

namespace headrace::compile {

/// One call, in the form that the C++ and the Python front ends both give it.
struct FunctionCall {
  graph::Subject subject;
  std::vector<graph::NamedTensor> inputs;
  /// For a static function: the other arguments, and the modules' training flags.
  std::string key;
};

/// Whether this thread is being captured, so that a compiled function should run as it was written.
bool is_capturing();

/// May be called from several threads at once.
class Function {
 public:
  /// Throws `ArgumentError` for bad options.
  explicit Function(CompileOptions options);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  /// Sets the result's `outputs` and `structure`.
  graph::Result call(const FunctionCall& call);

  /// Captures and compiles as `call` would, and runs nothing.
  CompileReport explain(const FunctionCall& call);

  void recapture();

 private:
  class State;
  std::unique_ptr<State> state_;
};

// A graph knows only plain tensors. So sharded ones enter it as this rank's shards, and its outputs
// are put together again.

/// The `structure` of a result of `run_on_shards`.
struct Assembly {
  /// Null for an output that is plain.
  std::vector<std::shared_ptr<const dispatch::Distribution>> outputs;
  std::vector<dispatch::OutputLink> links;
  /// Of a sharded tensor that draws random numbers, if one does.
  std::shared_ptr<const dispatch::Distribution> random;
  std::shared_ptr<const void> structure;  // the function's own

  /// What the function returns, from this rank's shards of it.
  [[nodiscard]] graph::Result restore(std::vector<at::Tensor> local_shards) const;
};

/// The call with shards for its sharded inputs and state, through which their gradients flow, and
/// with their layouts in its texts. Nothing if it has none. Its subject is not to be run.
std::optional<FunctionCall> with_shards(const FunctionCall& call);

/// `call.subject.run`, for a capture, from and to shards.
graph::Result run_on_shards(const FunctionCall& call, const std::vector<at::Tensor>& local_shards);

}  // namespace headrace::compile
