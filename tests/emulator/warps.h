// Runs a block of a GPU's threads on one thread of the CPU, each with a stack of its own.
#pragma once

#include <cstdint>
#include <functional>

namespace headrace::emulator {

/// Each warp runs as far as it can before the next, so a missing barrier shows. Throws if the
/// threads do not all meet at the same barriers, or a warp's at the same shuffles.
void run_block(unsigned threads, bool backwards, const std::function<void()>& body);

// For the body.

unsigned thread_index();
void synchronize_block();
/// What the lane whose number differs by the bits of `mask` passes.
std::uint64_t shuffle(std::uint64_t bits, unsigned mask);

}  // namespace headrace::emulator
