// An edge between stages beside the chain, as in a U-Net.
#pragma once

#include <optional>

namespace headrace::schedule {

/// The F of stage `to` also needs the F of the earlier stage `from`, whose I needs the I of `to`.
struct Skip {
  int from = 0;
  int to = 0;
  /// Delays this edge's messages, each way, if the stages are on two ranks. By default the latency
  /// of any other message, which the chain of stages always takes at least as long as.
  std::optional<double> latency = std::nullopt;
};

}  // namespace headrace::schedule
