#include "headrace/dispatch/seeding.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "headrace/base/error.h"
#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/random.h"

namespace headrace::dispatch {
namespace {

// That other ranks may have drawn between a checkpoint's start and its random operator.
constexpr int kMostForeignTokens = 65'536;

void proceed_unobserved(Proceed proceed) {
  const Unobserved unobserved;
  proceed();
}

}  // namespace

void Seeding::begin_forward(uint64_t stream) {
  next_ = stream;
  default_seed_ = default_seed();
  backward_ = false;
  has_backward_ = c10::GradMode::is_enabled();
  tokens_.clear();
  own_uses_ = 0;
}

void Seeding::begin_backward(uint64_t stream) {
  next_ = stream;
  backward_ = true;
}

void Seeding::observe(const Operator& op, Stack& stack, Proceed proceed) {
  const bool has_kernel = has_own_kernel(op);
  if (has_kernel && is_random(op, stack) && !is_tracing()) {
    run_random(op, stack, proceed);
  } else if (has_kernel && is_aten(op)) {
    proceed_unobserved(proceed);
  } else {
    proceed();
  }
}

void Seeding::run_random(const Operator& op, Stack& stack, Proceed proceed) {
  const std::optional<int> slot = op.schema().argumentIndexWithName("generator");
  if (slot && stack[*slot].isGenerator()) {
    if (!backward_) repeat_own_generator(stack[*slot]);
    proceed_unobserved(proceed);
    return;
  }
  if (inner_.defined()) {
    if (slot) stack[*slot] = inner_;
    slot ? proceed_unobserved(proceed) : proceed();
    return;
  }
  if (!part_seed_) {
    const uint64_t stream = backward_ ? backward_stream(op) : forward_stream(op);
    const auto redraw = [&](Stack& part, uint64_t seed) {
      part_seed_ = mix_seed(seed, stream);
      op.callBoxed(part);
    };
    if (divide_ && divide_(op, stack, stream, redraw)) return;
    part_seed_ = mix_seed(seed_, stream);
  }
  const uint64_t seed = *std::exchange(part_seed_, std::nullopt);
  // The CPU's default generator is not swapped, since a checkpoint on another rank may be saving
  // it. ATen's kernels pass the work on to an operator that takes a generator.
  if (!slot && is_aten(op)) {
    const at::Generator generator = new_generator(stack, seed);
    if (generator.device().is_cpu()) {
      inner_ = generator;
      const auto reset = c10::make_scope_exit([this] { inner_ = {}; });
      proceed();
      return;
    }
  }
  run_seeded(op, stack, seed, [&] { proceed_unobserved(proceed); });
}

void Seeding::repeat_own_generator(c10::IValue& generator) {
  if (own_uses_ == own_generators_.size()) {
    own_generators_.push_back(copy_of(generator.toGenerator()));
  } else {
    generator = copy_of(own_generators_[own_uses_]);
  }
  ++own_uses_;
}

uint64_t Seeding::forward_stream(const Operator& op) {
  if (default_seed() != default_seed_) {
    fail("Pipeline: the model seeds the random generator before ", op.schema().name(),
         ", and the ranks share that generator. Seed it before the step, or pass the operator a ",
         "generator of its own.");
  }
  if (has_backward_ && (!c10::GradMode::is_enabled() || has_saved_tensor_hooks())) {
    tokens_[draw(default_generator())] = next_;
  }
  return next_++;
}

uint64_t Seeding::backward_stream(const Operator& op) {
  if (tokens_.empty()) return next_++;
  const at::Generator ahead = copy_of(default_generator());
  for (int draws = 1; draws <= kMostForeignTokens; ++draws) {
    const auto token = tokens_.find(draw(ahead));
    if (token == tokens_.end()) continue;
    for (int i = 0; i < draws; ++i) draw(default_generator());
    return token->second;
  }
  if (c10::GradMode::is_enabled()) {
    fail("Pipeline: the model repeats ", op.schema().name(), " in its backward pass, from another ",
         "state of the generator than the first time. Keep preserve_rng_state=True, and draw no ",
         "numbers on other threads during a step.");
  }
  return next_++;
}

}  // namespace headrace::dispatch
