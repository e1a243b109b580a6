// Random operators get their numbers from a seed, so that thread timing cannot change them.
#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>

#include "headrace/dispatch/interceptor.h"

namespace headrace::dispatch {

/// False for dropout and attention that are told to drop nothing.
bool is_random(const Operator& op, const Stack& arguments);

uint64_t mix_seed(uint64_t seed, uint64_t value);

/// Leaves the default generators as they were.
void call_seeded(const Operator& op, Stack& stack, c10::Device device, uint64_t seed);

/// The one that `torch.manual_seed` sets for the CPU.
at::Generator default_generator();

at::Generator copy_of(at::Generator generator);

/// The generator's next number.
uint64_t draw(at::Generator generator);

/// Puts a generator back to where it stood.
class GeneratorRewind {
 public:
  explicit GeneratorRewind(at::Generator generator);
  GeneratorRewind(const GeneratorRewind&) = delete;
  GeneratorRewind& operator=(const GeneratorRewind&) = delete;
  ~GeneratorRewind();

 private:
  at::Generator generator_;
  at::Tensor state_;
};

}  // namespace headrace::dispatch
