// Makes text from outside, such as a module's or a file's name, safe to show.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace headrace::schedule {

/// Valid UTF-8 on one line. Broken bytes, control characters, overrides of the writing direction
/// and what XML forbids become U+FFFD. Text past `most` characters is cut, and ends in an ellipsis.
std::string printable(std::string_view text, size_t most = 1000);

}  // namespace headrace::schedule
