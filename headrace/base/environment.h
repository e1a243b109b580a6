// Switches among the environment's variables. HEADRACE_DUMP prints stages of compilation.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "headrace/base/error.h"

namespace headrace {

/// Unless the variable is 0. Throws `ArgumentError` for another word than 0 or 1, which says that 0
/// is to `if_off`.
inline bool is_switched_on(const char* variable, std::string_view if_off) {
  const char* setting = std::getenv(variable);
  const std::string_view word = setting != nullptr ? setting : "";
  if (word.empty() || word == "0" || word == "1") return word != "0";
  fail<ArgumentError>(variable, " is \"", word, "\". Set it to 0 to ", if_off,
                      ", or to 1, the default.");
}

// HEADRACE_DUMP=graph,kernels,plan prints those stages of compilation to standard error.

enum class Dump : std::uint8_t { graph, kernels, plan, program };

/// Throws `ArgumentError` if the variable holds an unknown word.
bool dumping(Dump topic);

void dump(std::string_view title, std::string_view text);

}  // namespace headrace
