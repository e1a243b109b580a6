// Building strings from streamable values.
#pragma once

#include <cstdint>
#include <iomanip>
#include <sstream>
#include <string>
#include <string_view>

namespace headrace {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::ostringstream out;
  std::string_view gap;
  for (const auto& item : items) {
    out << gap << item;
    gap = separator;
  }
  return out.str();
}

/// "1 stage", "2 stages".
template <class Count>
std::string counted(Count count, std::string_view noun) {
  const std::string_view plural = noun.ends_with("ch") ? "es" : "s";
  return concat(count, ' ', noun, count == 1 ? "" : plural);
}

/// "1.25 GB".
inline std::string in_bytes(int64_t bytes) {
  const bool is_large = bytes >= 1'000'000'000;
  return concat(std::setprecision(4), static_cast<double>(bytes) / (is_large ? 1e9 : 1e6),
                is_large ? " GB" : " MB");
}

}  // namespace headrace
