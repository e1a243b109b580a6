// HEADRACE_DUMP=graph,kernels,plan prints those stages of compilation to standard error.
#pragma once

#include <cstdint>
#include <string_view>

namespace headrace {

enum class Dump : std::uint8_t { graph, kernels, plan, program };

/// Throws `ArgumentError` if the variable holds an unknown word.
bool dumping(Dump topic);

void dump(std::string_view title, std::string_view text);

}  // namespace headrace
