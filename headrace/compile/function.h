// A compiled function, whatever its language: it captures and compiles what each call needs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "headrace/compile/options.h"
#include "headrace/compile/report.h"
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

}  // namespace headrace::compile
