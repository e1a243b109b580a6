#include "headrace/pipeline/eager/observer.h"

#include "headrace/dispatch/modes.h"

namespace headrace::pipeline {

void StageObserver::observe(const dispatch::Operator& op, dispatch::Stack& stack,
                            dispatch::Proceed proceed) {
  if (dispatch::is_tracing()) {
    const dispatch::Unobserved unobserved;
    proceed();
    return;
  }
  if (access != nullptr && scalars != nullptr) access->check_reads(stack);
  if (!deferred_.empty()) defer_statistics(op, stack);
  if (replicas != nullptr) replicas->substitute(stack);
  const auto run = [&] { seeding.observe(op, stack, proceed); };
  if (scalars == nullptr) {
    run();
    return;
  }
  saw_saved_tensor_hooks |= dispatch::has_saved_tensor_hooks();
  computes_plainly(stack) ? scalars->observe(op, stack, run) : run();
  saw_half_precision |= !stack.empty() && stack[0].isTensor() && stack[0].toTensor().defined() &&
                        c10::isReducedFloatingType(stack[0].toTensor().scalar_type());
}

void StageObserver::defer_statistics(const dispatch::Operator& op, dispatch::Stack& stack) {
  const std::optional<graph::RunningStatistics> running = graph::running_statistics(op, stack);
  if (!running || !deferred_.contains(running->mean.unsafeGetTensorImpl())) return;
  graph::drop_running_statistics(op, stack);
  if (scalars == nullptr) return;
  const dispatch::Bypass bypass;
  statistics.push_back({.running = *running, .moments = graph::moments_of(stack[0].toTensor())});
}

}  // namespace headrace::pipeline
