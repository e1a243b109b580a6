// Replaces the characters that a terminal or a parser would act on.
#include "headrace/schedule/label.h"

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>
#include <utility>

namespace headrace::schedule {
namespace {

constexpr size_t kLongestCharacter = 4;

std::string valid_utf8(std::string_view text) {
  using nlohmann::json;
  return json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
}

/// UTF-8 sorts as its code points do, so ranges of characters are ranges of strings.
bool is_unprintable(std::string_view character) {
  // NOLINTBEGIN(misc-misleading-bidirectional): these are the characters to remove.
  constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kRanges{{
      {"", "\x1f"},
      {"\x7f", "\xc2\x9f"},
      {"\xe2\x80\xa8", "\xe2\x80\xae"},
      {"\xe2\x81\xa6", "\xe2\x81\xa9"},
      {"\xef\xbf\xbe", "\xef\xbf\xbf"},
  }};
  // NOLINTEND(misc-misleading-bidirectional)
  return std::ranges::any_of(kRanges, [&](const auto& range) {
    return range.first <= character && character <= range.second;
  });
}

}  // namespace

std::string printable(std::string_view text, size_t most) {
  const std::string valid = valid_utf8(text.substr(0, (most + 1) * kLongestCharacter));
  std::string_view rest = valid;
  std::string shown;
  for (size_t count = 0; count < most && !rest.empty(); ++count) {
    const int bytes = std::max(1, std::countl_one(static_cast<unsigned char>(rest.front())));
    const std::string_view character = rest.substr(0, bytes);
    shown += is_unprintable(character) ? "\ufffd" : character;
    rest.remove_prefix(character.size());
  }
  return rest.empty() ? shown : shown + "\u2026";
}

}  // namespace headrace::schedule
