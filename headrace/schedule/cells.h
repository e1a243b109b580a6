// Splits CSV text into cells and numbers them as a spreadsheet does.
#pragma once

#include <cstddef>
#include <functional>
#include <iosfwd>
#include <string_view>

namespace headrace::schedule {

/// Counts from 1, blank rows and cells included.
struct CellPlace {
  size_t row = 1;
  size_t column = 1;
};

/// "row 2, column 28 (AB2)".
std::ostream& operator<<(std::ostream& out, const CellPlace& place);

struct Cell {
  /// Without the blanks and the quotes around it. Quotes that do not pair up are left in.
  std::string_view text;
  CellPlace place;
};

/// Visits the cells that are not blank. Rows end with LF, CRLF or CR. Cells end with a comma or,
/// in text that has none, with a tab or a semicolon, as spreadsheets in some countries save them.
void for_each_cell(std::string_view text, const std::function<void(const Cell&)>& visit);

/// Without white space, no-break spaces and byte-order marks at either end.
std::string_view trim_blanks(std::string_view text);

}  // namespace headrace::schedule
