// Turns the cells of PyTorch's schedule CSV into actions, or says which cell is wrong and why.
#include "headrace/schedule/csv.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <iomanip>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/schedule/cells.h"
#include "headrace/schedule/label.h"
#include "headrace/schedule/schedule.h"
#include "headrace/schedule/sizes.h"
#include "headrace/schedule/user_file.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {
namespace {

constexpr std::string_view kOverlapEnd = ")OVERLAP_F_B";
constexpr std::string_view kLegalCells =
    "A cell is blank; or a stage, then F, I, W, B, SEND_F, RECV_F, SEND_B or RECV_B, then a "
    "micro-batch, as in 2F0; or a stage, then UNSHARD, RESHARD or REDUCE_GRAD; or an overlap, as "
    "in (0F3;7B1)OVERLAP_F_B.";

struct CellKind {
  std::string_view word;
  /// None for the cells that compute nothing. Messages follow from the data dependencies.
  std::optional<Pass> pass;
  bool needs_microbatch = true;
};

constexpr std::array<CellKind, 11> kCellKinds{{
    {"F", Pass::forward},
    {"I", Pass::input_gradient},
    {"W", Pass::weight_gradient},
    {"B", Pass::backward},
    {"SEND_F"},
    {"RECV_F"},
    {"SEND_B"},
    {"RECV_B"},
    {"UNSHARD", std::nullopt, false},
    {"RESHARD", std::nullopt, false},
    {"REDUCE_GRAD", std::nullopt, false},
}};

/// How other kinds of file begin, and what they are.
constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kForeignStarts{{
    {"\xff\xfe", "UTF-16 or UTF-32 text"},
    {"\xfe\xff", "UTF-16 text"},
    {"PK\x03\x04", "a workbook or a zip archive"},
    {"\xd0\xcf\x11\xe0", "a workbook"},
    {"\x1f\x8b", "compressed with gzip"},
}};

/// A cell, or a part of an overlap cell, whose numbers may still be too large.
struct CellAction {
  std::int64_t stage = 0;
  std::optional<Pass> pass;
  std::int64_t microbatch = 0;

  bool operator==(const CellAction&) const = default;
};

/// Removes the digits that `text` begins with. Saturates.
std::optional<std::int64_t> take_number(std::string_view& text) {
  if (text.empty() || text.front() < '0' || text.front() > '9') return std::nullopt;
  int value = std::numeric_limits<int>::max();
  text.remove_prefix(std::from_chars(text.data(), text.data() + text.size(), value).ptr -
                     text.data());
  return value;
}

std::optional<CellAction> parse_action(std::string_view text) {
  const auto stage = take_number(text);
  const auto* kind = std::ranges::find_if(
      kCellKinds, [&](const CellKind& each) { return text.starts_with(each.word); });
  if (!stage || kind == kCellKinds.end()) return std::nullopt;
  text.remove_prefix(kind->word.size());
  const auto microbatch = take_number(text);
  if (!text.empty() || (kind->needs_microbatch && !microbatch)) return std::nullopt;
  return CellAction{.stage = *stage, .pass = kind->pass, .microbatch = microbatch.value_or(0)};
}

/// Visits the cell's action, or an overlap's from left to right, which is how PyTorch runs them.
/// False if the cell is not legal.
template <class Visit>
bool for_each_action(std::string_view cell, Visit visit) {
  const bool overlap = cell.starts_with('(') && cell.ends_with(kOverlapEnd);
  std::string_view rest = overlap ? cell.substr(1, cell.size() - kOverlapEnd.size() - 1) : cell;
  while (true) {
    const size_t end = overlap ? rest.find(';') : std::string_view::npos;
    const auto action = parse_action(overlap ? trim_blanks(rest.substr(0, end)) : rest);
    if (!action) return false;
    visit(*action);
    if (end == std::string_view::npos) return true;
    rest.remove_prefix(end + 1);
  }
}

/// Legal cells are ASCII, so any other byte is spelled out: it may be invisible or a look-alike.
std::string spell_cell(std::string_view text) {
  constexpr size_t kShownBytes = 40;
  std::string shown;
  for (const unsigned char byte : text.substr(0, kShownBytes)) {
    const bool plain = byte >= ' ' && byte <= '~';
    shown += plain ? concat(byte) : concat("\\x", std::hex, std::setfill('0'), std::setw(2), +byte);
  }
  return concat('"', shown, text.size() > kShownBytes ? "...\"" : "\"");
}

/// A sentence on the likely cause of a cell that is not legal, or nothing.
std::string_view likely_cause(std::string_view text, bool heads_row_or_file) {
  if (text.find('"') != std::string_view::npos) return "Its quotes do not pair up. ";
  if (text.starts_with('(')) return "";
  const size_t gap = text.find_first_of(" \t;|:,");
  if (gap != std::string_view::npos && parse_action(text.substr(0, gap))) {
    return "Give each action a cell of its own, with commas between cells. ";
  }
  const bool near_miss = take_number(text) && !text.empty();
  if (near_miss) {
    const auto is_lower = [](char c) { return c >= 'a' && c <= 'z'; };
    return is_lower(text.front()) ? "Letters are upper case. " : "";
  }
  return heads_row_or_file ? "Remove any title, header, comment or column of rank names. " : "";
}

/// Gathers cells into rows. A row of blank cells is no rank.
class RowReader {
 public:
  /// `source` begins each message.
  explicit RowReader(std::string source) : source_(std::move(source)) {}

  Rows read(std::string_view text) && {
    for_each_cell(text, [this](const Cell& cell) { add_cell(cell); });
    if (rows_.empty()) {
      fail<ArgumentError>(source_, " is empty. Write a row per rank, with cells such as 0F0,0B0.");
    }
    check_row_computes();
    return std::move(rows_);
  }

 private:
  void add_cell(const Cell& cell) {
    const bool heads_row = cell.place.row != row_;
    if (heads_row) begin_row(cell);
    if (!for_each_action(cell.text, [&](const CellAction& action) { add_action(action, cell); })) {
      refuse(cell, "is not an action. ", likely_cause(cell.text, heads_row), kLegalCells);
    }
  }

  void begin_row(const Cell& cell) {
    if (!rows_.empty()) check_row_computes();
    if (std::cmp_equal(rows_.size(), kMaxStages)) {
      refuse(cell, "begins a row past the limit of ", kMaxStages, ". Write one row per rank.");
    }
    row_ = cell.place.row;
    rows_.emplace_back();
  }

  void check_row_computes() const {
    if (rows_.back().empty()) {
      fail<ArgumentError>(source_, ", row ", row_,
                          " has no F, I, W or B. Give its rank a stage or remove the row.");
    }
  }

  void add_action(const CellAction& action, const Cell& cell) {
    const auto& [stage, pass, microbatch] = action;
    if (stage >= kMaxStages || (stage + 1) * (microbatch + 1) > kMaxForwards) {
      refuse(cell, "is over the limit of ", kMaxStages, " stages, or of ", kMaxForwards,
             " for stages times micro-batches. Number both from 0, without gaps.");
    }
    if (!pass) return;
    if (++actions_ > 3 * kMaxForwards) {
      refuse(cell, "is past the limit of ", 3 * kMaxForwards, " actions. Use fewer micro-batches.");
    }
    rows_.back().push_back({static_cast<int>(stage), *pass, static_cast<int>(microbatch)});
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Cell& cell, const Parts&... parts) const {
    fail<ArgumentError>(source_, ", ", cell.place, ": ", spell_cell(cell.text), ' ', parts...);
  }

  std::string source_;
  Rows rows_;
  /// The spreadsheet's number for `rows_.back()`.
  size_t row_ = 0;
  std::int64_t actions_ = 0;
};

void check_is_text(std::string_view text, std::string_view source) {
  constexpr size_t kSniffedBytes = 4;
  const bool nul = text.substr(0, kSniffedBytes).find('\0') != std::string_view::npos;
  std::string_view kind = nul ? "UTF-16, UTF-32 or not text at all" : "";
  for (const auto& [start, meaning] : kForeignStarts) {
    if (text.starts_with(start)) kind = meaning;
  }
  if (!kind.empty()) fail<ArgumentError>(source, " is ", kind, ". Save it as CSV in UTF-8.");
}

/// A sentence on where the first action that `message` names stands in `text`, or nothing.
std::string locate_first_action(std::string_view message, std::string_view text) {
  std::istringstream words{std::string(message)};
  std::optional<CellAction> sought;
  std::string word;
  while (!sought && words >> word) {
    word = word.substr(0, word.find_first_of(",.;"));
    sought = parse_action(word);
  }
  std::vector<CellPlace> places;
  for_each_cell(sought ? text : "", [&](const Cell& cell) {
    for_each_action(cell.text, [&](const CellAction& action) {
      if (action == sought && places.size() < 2) places.push_back(cell.place);
    });
  });
  return places.empty() ? "" : concat(' ', word, " is at ", join(places, " and at "), '.');
}

Schedule parse_schedule(std::string_view text, const std::string& source, std::string name) {
  check_is_text(text, source);
  Rows rows = RowReader(source).read(text);
  try {
    return Schedule(std::move(rows), std::move(name));
  } catch (const ArgumentError& error) {
    fail<ArgumentError>(error.what(), locate_first_action(error.what(), text));
  }
}

}  // namespace

bool looks_like_csv(std::string_view text) {
  return text.find_first_of(",\r\n") != std::string_view::npos ||
         for_each_action(trim_blanks(text), [](const CellAction&) {});
}

}  // namespace headrace::schedule

namespace headrace {

Schedule Schedule::from_csv(std::string_view text, std::string name) {
  if (text.size() > schedule::kMaxCsvBytes) {
    fail<ArgumentError>("Schedule: the CSV has ", text.size(), " bytes, over the limit of ",
                        schedule::kMaxCsvBytes, ". Check that it is the right text.");
  }
  return schedule::parse_schedule(text, "Schedule: the CSV", std::move(name));
}

Schedule Schedule::load(const std::filesystem::path& path) {
  return schedule::parse_schedule(
      schedule::read_user_file("Schedule", path, schedule::kMaxCsvBytes),
      "Schedule: " + schedule::quoted_path(path), schedule::printable(path.filename().native()));
}

}  // namespace headrace
