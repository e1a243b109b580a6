// Hands every operator that a thread calls, and those of its backward passes, to a handler.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <vector>

namespace headrace::dispatch {

using Operator = c10::OperatorHandle;
using Stack = std::vector<c10::IValue>;

/// Both calls find exactly the operator's arguments on the stack, and leave its results there.
/// Operators that a handler calls are intercepted too, unless it holds a `Bypass`.
class Handler {
 public:
  Handler() = default;
  Handler(const Handler&) = delete;
  Handler& operator=(const Handler&) = delete;
  virtual ~Handler() = default;

  /// An operator as it was called: above autograd and autocast, and not yet decomposed.
  virtual void observe(const Operator& /*op*/, Stack& /*stack*/,
                       c10::function_ref<void()> proceed) {
    proceed();
  }

  /// An operator that has a kernel of its own, in place of that kernel.
  virtual void call(const Operator& op, Stack& stack) = 0;
};

/// Intercepts for as long as it lives.
class Interception {
 public:
  explicit Interception(Handler& handler);

 private:
  c10::DebugInfoGuard handler_;
  c10::impl::IncludeDispatchKeyGuard keys_;
};

/// The handler of the innermost interception on this thread, or null.
Handler* current_handler();

/// Operators go straight to their kernels: no interception, autograd or autocast.
class Bypass {
 public:
  Bypass();

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_;
};

}  // namespace headrace::dispatch
