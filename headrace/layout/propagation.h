// The one algorithm that derives layouts from a dimension rule.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/layout/layout.h"

namespace headrace::layout {

// Dimension rules: an operator says only how its dimensions correspond, as in `ik,kj->ij`.

/// A character for each dimension. Those with the same label have one size and are cut alike.
using Labels = std::string;

/// The label of a dimension that corresponds to no other, and is never cut.
inline constexpr char kWhole = '_';

/// Labels that no written rule uses, always the same for a position.
Labels numbered_labels(size_t count);

/// Defines `label` as a dimension of `outer` blocks, each of `base` times `inner` elements.
struct Multiple {
  char label = kWhole;
  char base = kWhole;
  int64_t outer = 1;
  int64_t inner = 1;
};

struct Rule {
  /// An operand with no labels is whole.
  std::vector<Labels> operands;
  /// A result that lacks a label which is cut is left pending. Results past these are the same on
  /// every rank.
  std::vector<Labels> results;
  Reduction reduction = Reduction::sum;
  /// Labels that are never cut, and labels of which a rank must hold one range.
  Labels whole;
  Labels unbroken;
  std::vector<Multiple> multiples;
  /// Operands in which the operator is jointly linear, so that their pending sums may stay so.
  std::vector<size_t> linear;
  /// Operands that it adds to the first result, such as a bias.
  std::vector<size_t> addends;
  /// Operands whose values it does not read.
  std::vector<size_t> unread;
};

/// The shape of each operand, or nothing for one that is absent.
using Shapes = std::vector<std::optional<Sizes>>;

/// Reads `ik,kj->ij`. A term may hold `_`, and one `...` for dimensions that broadcast from the
/// right. Nothing if an operand has another number of dimensions.
std::optional<Rule> parse_rule(std::string_view text, const Shapes& shapes);

/// `...,...->...`, with so many operands and results.
std::string broadcasting_rule(size_t operands, size_t results);

/// Throws `ArgumentError`, with no caller's name, for text that is no rule.
void check_rule(std::string_view text);

struct Operand {
  std::optional<Layout> layout;  // nothing if it is absent
  bool is_written = false;
};

/// With its operands in these layouts, an operator can run on each rank's shards.
struct Solution {
  std::map<char, Division> labels;
  std::vector<std::optional<Layout>> operands;
  /// A dimension that has no operand's label is undivided, with a size of `kUnknownSize`.
  std::vector<Layout> results;
};

inline constexpr int64_t kUnknownSize = -1;

/// Tries each operand as the one whose cuts come first, and takes the solution that communicates
/// least. A written operand always comes first. Nothing if the shapes break the rule.
std::optional<Solution> propagate(const Rule& rule, const std::vector<Operand>& operands,
                                  const MeshShape& mesh);

}  // namespace headrace::layout
