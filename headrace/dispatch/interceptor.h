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

inline bool is_aten(const Operator& op) { return op.schema().name().starts_with("aten::"); }

using Proceed = c10::function_ref<void()>;

/// Its calls find exactly the operator's arguments on the stack, and leave its results there.
/// Operators that it calls are seen too, unless it holds a `Bypass`.
class Observer {
 public:
  Observer() = default;
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  virtual ~Observer() = default;

  /// An operator as it was called: above autograd and autocast, and not yet decomposed.
  virtual void observe(const Operator& /*op*/, Stack& /*stack*/, Proceed proceed) { proceed(); }
};

class Handler : public Observer {
 public:
  /// An operator that has a kernel of its own, in place of that kernel.
  virtual void call(const Operator& op, Stack& stack) = 0;
};

/// Intercepts for as long as it lives.
class Interception {
 public:
  explicit Interception(Handler& handler);
  explicit Interception(Observer& observer);

 private:
  c10::DebugInfoGuard handler_;
  c10::impl::IncludeDispatchKeyGuard keys_;
};

/// The handler of the innermost interception on this thread, or null.
Handler* current_handler();

/// False for a composite, which only calls other operators.
bool has_own_kernel(const Operator& op);

/// Operators go unseen by an observer, and still pass through autograd and autocast.
class Unobserved {
 public:
  Unobserved();

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_;
};

/// Operators go straight to their kernels: no interception, autograd or autocast.
class Bypass {
 public:
  Bypass();

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_;
};

}  // namespace headrace::dispatch
