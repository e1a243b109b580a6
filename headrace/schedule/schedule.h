// A schedule is data: for each rank, the actions it runs, in order.
#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

/// F, I, W, and B for I and W at once.
enum class Pass : std::uint8_t { forward, input_gradient, weight_gradient, backward };

/// 'F', 'I', 'W' or 'B'.
char letter(Pass pass);

struct Action {
  int stage = 0;
  Pass pass = Pass::forward;
  int microbatch = 0;

  auto operator<=>(const Action&) const = default;
};

/// Prints as PyTorch does: `2I0` is stage 2, I, micro-batch 0.
std::ostream& operator<<(std::ostream& out, const Action& action);

/// Always valid: the constructor runs the verifier.
class Schedule {
 public:
  /// `rows[r]` is rank r's list. Throws `ArgumentError` naming the missing or repeated action,
  /// the wrong order, or the cycle of a deadlock.
  explicit Schedule(std::vector<std::vector<Action>> rows, std::string name = "custom");

  /// Reads PyTorch's CSV, with or without its communication cells, as docs/cli.md describes it.
  /// Throws `ArgumentError` with the row and column of a bad cell, or as the constructor does.
  static Schedule from_csv(std::string_view text, std::string name = "custom");
  /// As `from_csv`, and named after the file.
  static Schedule load(const std::filesystem::path& path);

  /// The same actions in the same order on the same ranks, whatever the names.
  bool operator==(const Schedule& other) const { return rows_ == other.rows_; }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int ranks() const { return static_cast<int>(rows_.size()); }
  [[nodiscard]] int stages() const { return static_cast<int>(placement_.size()); }
  [[nodiscard]] int microbatches() const { return microbatches_; }
  [[nodiscard]] int rank_of(int stage) const { return placement_.at(stage); }
  [[nodiscard]] const std::vector<Action>& actions(int rank) const { return rows_.at(rank); }
  [[nodiscard]] const std::vector<std::vector<Action>>& rows() const { return rows_; }
  /// The rank of each stage.
  [[nodiscard]] const std::vector<int>& placement() const { return placement_; }

  /// PyTorch's compute-only format: a row per rank, a cell per action.
  [[nodiscard]] std::string csv() const;

 private:
  std::string name_;
  std::vector<std::vector<Action>> rows_;
  std::vector<int> placement_;
  int microbatches_ = 0;
};

}  // namespace headrace
