// Finds where each cell of CSV text ends.
#include "headrace/schedule/cells.h"

#include <algorithm>
#include <array>
#include <ostream>
#include <string>

namespace headrace::schedule {
namespace {

constexpr std::array<std::string_view, 6> kBlanks{" ", "\t", "\r", "\n", "\u00a0", "\ufeff"};

/// Parentheses shield the semicolon of an overlap cell, and quotes shield everything.
size_t cell_length(std::string_view text, char separator) {
  bool quoted = false;
  bool bracketed = false;
  for (size_t index = 0; index < text.size(); ++index) {
    const char c = text[index];
    quoted = quoted != (c == '"');
    bracketed = c == '(' || (bracketed && c != ')');
    const bool separates = c == separator && (c != ';' || !bracketed);
    if (!quoted && (separates || c == '\n' || c == '\r')) return index;
  }
  return text.size();
}

char separator_of(std::string_view text) {
  if (text.find(',') != std::string_view::npos) return ',';
  const std::string_view inner = trim_blanks(text);
  const std::string_view first = inner.substr(0, cell_length(inner, ';'));
  const bool tabs = trim_blanks(first).find('\t') != std::string_view::npos;
  return tabs || text.find(';') == std::string_view::npos ? '\t' : ';';
}

std::string_view unquote(std::string_view cell) {
  const bool quoted = cell.size() >= 2 && cell.front() == '"' && cell.back() == '"';
  return quoted ? trim_blanks(cell.substr(1, cell.size() - 2)) : cell;
}

std::string column_letters(size_t column) {
  std::string letters;
  for (; column > 0; column = (column - 1) / 26) {
    letters.insert(letters.begin(), static_cast<char>('A' + ((column - 1) % 26)));
  }
  return letters;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const CellPlace& place) {
  return out << "row " << place.row << ", column " << place.column << " ("
             << column_letters(place.column) << place.row << ')';
}

std::string_view trim_blanks(std::string_view text) {
  for (size_t before = 0; before != text.size() && !text.empty();) {
    before = text.size();
    for (const std::string_view blank : kBlanks) {
      if (text.starts_with(blank)) text.remove_prefix(blank.size());
      if (text.ends_with(blank)) text.remove_suffix(blank.size());
    }
  }
  return text;
}

void for_each_cell(std::string_view text, const std::function<void(const Cell&)>& visit) {
  const char separator = separator_of(text);
  for (CellPlace place; !text.empty();) {
    const size_t length = cell_length(text, separator);
    const Cell cell{.text = unquote(trim_blanks(text.substr(0, length))), .place = place};
    if (!cell.text.empty()) visit(cell);
    text.remove_prefix(length);
    place = text.starts_with(separator) ? CellPlace{place.row, place.column + 1}
                                        : CellPlace{place.row + 1, 1};
    text.remove_prefix(std::min<size_t>(text.starts_with("\r\n") ? 2 : 1, text.size()));
  }
}

}  // namespace headrace::schedule
