#include "headrace/base/environment.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <string>

#include "headrace/base/error.h"

namespace headrace {

bool dumping(Dump topic) {
  constexpr std::array<std::string_view, 4> kTopics{"graph", "kernels", "plan", "program"};
  const char* setting = std::getenv("HEADRACE_DUMP");
  std::istringstream words(setting != nullptr ? setting : "");
  bool found = false;
  for (std::string word; std::getline(words >> std::ws, word, ',');) {
    if (std::ranges::find(kTopics, word) == kTopics.end()) {
      fail<ArgumentError>("HEADRACE_DUMP: unknown word \"", word, "\". Choose from ", join(kTopics),
                          ", separated by commas.");
    }
    found = found || word == kTopics.at(static_cast<size_t>(topic));
  }
  return found;
}

void dump(std::string_view title, std::string_view text) {
  std::cerr << concat("== ", title, " ==\n", text, text.ends_with('\n') ? "" : "\n");
}

}  // namespace headrace
