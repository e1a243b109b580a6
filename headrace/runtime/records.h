// What ranks tell each other besides tensors, as bytes. They all run one build, so it has no
// version.
#pragma once

#include <string>
#include <string_view>

namespace headrace::runtime {

/// For the types that some source file lists with `HEADRACE_RECORD`.
template <class Record>
std::string encode(const Record& record);

template <class Record>
Record decode(std::string_view bytes);

}  // namespace headrace::runtime
