#include "headrace/pipeline/eager/observer.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/phantom.h"

namespace headrace::pipeline {

bool computes_plainly(const dispatch::Stack& stack) {
  const dispatch::Unobserved unobserved;
  bool is_plain = !dispatch::is_tracing();
  for (const c10::IValue& argument : stack) {
    if (argument.isDevice() && argument.toDevice().is_meta()) return false;
    graph::for_each_tensor(argument, [&](const at::Tensor& tensor) {
      is_plain =
          is_plain && (!tensor.defined() || (dispatch::is_plain(tensor) && !tensor.is_meta()));
    });
  }
  return is_plain;
}

void StageObserver::observe(const dispatch::Operator& op, dispatch::Stack& stack,
                            dispatch::Proceed proceed) {
  if (dispatch::is_tracing()) {
    const dispatch::Unobserved unobserved;
    proceed();
    return;
  }
  const auto run = [&] { seeding.observe(op, stack, proceed); };
  if (large_results != nullptr && large_results->is_casting()) {
    large_results->observe(op, stack, run, proceed);
    return;
  }
  if (access != nullptr && is_first_forward) access->check_reads(stack);
  if (digest && computes_plainly(stack)) digest->add_call(op, stack);
  if (arguments != nullptr && is_first_forward) arguments->note_reads(stack);
  if (!deferred_.empty()) defer_statistics(op, stack);
  if (replicas != nullptr) replicas->substitute(stack);
  if (!is_first_forward) {
    const bool is_followed = rows != nullptr && !c10::GradMode::is_enabled() &&
                             dispatch::running_backward_node() && !dispatch::runs_own_formula() &&
                             computes_plainly(stack);
    is_followed ? rows->observe_gradient(op, stack, run) : run();
    return;
  }
  saw_saved_tensor_hooks |= dispatch::has_saved_tensor_hooks();
  if (rows != nullptr && computes_plainly(stack)) {
    // What the rows have no part in may go into a cache, and so needs its values.
    const bool is_spared = large_results != nullptr &&
                           std::ranges::any_of(graph::operands_of(stack), [&](const auto& each) {
                             return rows->follows(each) || dispatch::is_phantom(each);
                           });
    rows->observe(op, stack,
                  [&] { is_spared ? large_results->observe(op, stack, run, proceed) : run(); });
  } else {
    run();
  }
  saw_half_precision |= !stack.empty() && stack[0].isTensor() && stack[0].toTensor().defined() &&
                        c10::isReducedFloatingType(stack[0].toTensor().scalar_type());
}

void StageObserver::defer_statistics(const dispatch::Operator& op, dispatch::Stack& stack) {
  const std::optional<graph::RunningStatistics> running = graph::running_statistics(op, stack);
  if (!running || !deferred_.contains(running->mean.unsafeGetTensorImpl())) return;
  graph::drop_running_statistics(op, stack);
  if (!is_first_forward) return;
  const dispatch::Bypass bypass;
  statistics.push_back({.running = *running, .moments = graph::moments_of(stack[0].toTensor())});
}

}  // namespace headrace::pipeline
