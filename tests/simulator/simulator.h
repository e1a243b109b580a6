// An accelerator over host memory, as PyTorch's PrivateUse1 backend. Each operator runs at once,
// with the CPU's kernel, and is checked as if it ran whenever its stream's order allows.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <string>
#include <vector>

namespace headrace::simulator {

inline constexpr int kDevices = 3;
inline constexpr int64_t kMemory = 1U << 22U;  // that each claims to have

/// For the rest of the process, in which it counts as the machine's GPUs. Call it before any
/// backward pass.
void install();

inline c10::Device device(int index) {
  return {c10::DeviceType::PrivateUse1, static_cast<c10::DeviceIndex>(index)};
}

/// Ways in which it can be made to misbehave.
struct Defects {
  bool ignores_waits = false;
  bool ignores_records = false;
  bool has_memory_only_for_default_streams = false;
};

void set_defects(Defects defects);

struct Report {
  /// Each access that no event orders after a conflicting one, and each block that was freed while
  /// a stream that it was not recorded on might still use it.
  std::vector<std::string> hazards;
  /// Between a device and another, or the CPU, with no default stream involved.
  int64_t side_copies = 0;
};

struct GraphCounts {
  int64_t captures = 0;
  int64_t replays = 0;
  int64_t operators = 0;  // that have run in no graph
};

/// Since the last call. With `fail_next_capture`, that one throws at its end.
GraphCounts take_graph_counts(bool fail_next_capture = false);

/// Since the last call.
Report take_report();

}  // namespace headrace::simulator
