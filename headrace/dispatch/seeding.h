// Gives operators that run eagerly the random numbers that a capture of them would get.
#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/dispatch/interceptor.h"

namespace headrace::dispatch {

/// Each random operator takes the next stream of one seed.
///
/// torch.utils.checkpoint repeats operators in the backward pass, after it has rewound the default
/// generator. So an operator that may be repeated draws a token from that generator, and in the
/// backward pass the first of our tokens that the generator yields says which stream is meant.
class Seeding : public Observer {
 public:
  /// Calls the operator on other arguments, with the same stream of another seed.
  using Redraw = c10::function_ref<void(Stack&, uint64_t seed)>;
  /// May draw an operator's numbers in parts, and then returns true with its results on the stack.
  using Divide = std::function<bool(const Operator&, Stack&, uint64_t stream, Redraw)>;

  explicit Seeding(uint64_t seed, Divide divide = {}) : seed_(seed), divide_(std::move(divide)) {}

  /// Starts a forward pass at that stream. A second one repeats the numbers of the first.
  void begin_forward(uint64_t stream);
  void begin_backward(uint64_t stream);

  /// Leaves the operators inside ATen's own kernels unobserved.
  void observe(const Operator& op, Stack& stack, Proceed proceed) override;

  [[nodiscard]] uint64_t next_stream() const { return next_; }
  /// If so, no other thread may use the default generator during the backward pass.
  [[nodiscard]] bool may_rewind() const { return !tokens_.empty(); }

 private:
  void run_random(const Operator& op, Stack& stack, Proceed proceed);
  void repeat_own_generator(c10::IValue& generator);
  uint64_t forward_stream(const Operator& op);
  uint64_t backward_stream(const Operator& op);

  uint64_t seed_;
  Divide divide_;
  std::optional<uint64_t> part_seed_;  // for the operator that is called next
  uint64_t next_ = 0;
  uint64_t default_seed_ = 0;
  bool backward_ = false;
  bool has_backward_ = false;
  std::unordered_map<uint64_t, uint64_t> tokens_;  // to streams
  at::Generator inner_;                            // for the operators inside the running one
  std::vector<at::Generator> own_generators_;      // the model's, as each use first found it
  size_t own_uses_ = 0;
};

}  // namespace headrace::dispatch
