// Two rounds of one dynamic programme: the least largest run, then the least squares under it.
#include "headrace/schedule/balance.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>
#include <tuple>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/accounting.h"

namespace headrace::schedule {
namespace {

constexpr double kUnreachable = std::numeric_limits<double>::infinity();
/// Items times parts: the size of the table of choices.
constexpr size_t kMaxBalanceCells = 268'435'456;

/// The places 0 to n between items. The run from i to j costs `closing[j] - opening[i]`.
struct Boundaries {
  std::vector<double> prefix{0};
  std::vector<double> opening{0};
  std::vector<double> closing{0};

  Boundaries(std::span<const double> costs, std::span<const double> cut_costs) {
    for (size_t place = 1; place <= costs.size(); ++place) {
      const double cut = place < cut_costs.size() ? cut_costs[place] : 0;
      prefix.push_back(prefix.back() + costs[place - 1]);
      opening.push_back(prefix.back() - cut);
      closing.push_back(prefix.back() + cut);
    }
  }

  [[nodiscard]] size_t items() const { return prefix.size() - 1; }
};

/// A boundary at which a run may begin, with the best score of the runs before it.
struct RunStart {
  double score = kUnreachable;
  double opening = -kUnreachable;
  std::uint32_t place = 0;
};

/// The best start for a run that closes at a given cost, in logarithmic time: a Li Chao tree. Cut
/// prices put the boundaries out of order, so a sliding window will not do. But of two starts, the
/// one with the larger `opening` wins from some closing cost upwards, which is all the tree needs.
template <class Extend>
class StartTree {
 public:
  /// `closings` are sorted and hold every cost that will be asked about.
  StartTree(std::span<const double> closings, Extend extend)
      : closings_(closings), extend_(extend), nodes_(closings.size()) {}

  void clear() { std::ranges::fill(nodes_, RunStart{}); }

  void insert(RunStart start) {
    for (size_t low = 0, high = nodes_.size(); low < high && start.score < kUnreachable;) {
      const size_t middle = std::midpoint(low, high);
      RunStart& kept = nodes_[middle];
      const double mine = extend_(start, closings_[middle]);
      const double theirs = extend_(kept, closings_[middle]);
      if (mine < theirs || (mine == theirs && start.opening > kept.opening)) {
        std::swap(start, kept);
      }
      if (start.opening > kept.opening) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
  }

  /// The score with that run included, and the place where it begins.
  [[nodiscard]] std::pair<double, std::uint32_t> best(double closing) const {
    std::pair<double, std::uint32_t> result{kUnreachable, 0};
    for (size_t low = 0, high = nodes_.size(); low < high;) {
      const size_t middle = std::midpoint(low, high);
      if (nodes_[middle].score == kUnreachable) {
        break;
      }
      result = std::min(result, {extend_(nodes_[middle], closing), nodes_[middle].place});
      if (closing > closings_[middle]) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return result;
  }

 private:
  std::span<const double> closings_;
  Extend extend_;
  std::vector<RunStart> nodes_;
};

struct Split {
  double score = 0;
  std::vector<size_t> starts;
};

/// `began[k][j]` is where run k begins if it ends at j.
std::vector<size_t> trace_starts(const std::vector<std::vector<std::uint32_t>>& began, size_t end) {
  std::vector<size_t> starts(began.size() - 1);
  for (size_t part = starts.size(); part > 0; --part) {
    end = starts[part - 1] = began[part][end];
  }
  return starts;
}

/// The split into runs of at most `cap` with the least score, where `combine(score, run)` adds a
/// run to a score. One must exist.
template <class Combine>
Split best_split(const Boundaries& boundaries, size_t parts, double cap, Combine combine) {
  const size_t items = boundaries.items();
  const double total = boundaries.prefix.back();
  std::vector<double> closings = boundaries.closing;
  std::ranges::sort(closings);
  StartTree tree(closings, [&](const RunStart& start, double closing) {
    const double run = closing - start.opening;
    return run <= cap ? combine(start.score, run) : kUnreachable;
  });
  std::vector<std::vector<std::uint32_t>> began(parts, std::vector<std::uint32_t>(items + 1));
  std::vector<double> scores(items + 1, kUnreachable);
  scores[0] = 0;
  for (size_t part = 0; part < parts; ++part) {
    const double room_after = cap * static_cast<double>(parts - 1 - part);
    tree.clear();
    for (std::uint32_t place = 0; place <= items; ++place) {
      const double before = std::exchange(scores[place], kUnreachable);
      if (within(total, boundaries.prefix[place] + room_after)) {
        std::tie(scores[place], began[part][place]) = tree.best(boundaries.closing[place]);
      }
      tree.insert({.score = before, .opening = boundaries.opening[place], .place = place});
    }
  }
  return {.score = scores[items], .starts = trace_starts(began, items)};
}

/// The largest run when all have as many items: a bound that prunes the first round.
double largest_equal_run(const Boundaries& boundaries, size_t parts) {
  double largest = 0;
  for (size_t part = 0; part < parts; ++part) {
    const size_t begin = boundaries.items() * part / parts;
    const size_t end = boundaries.items() * (part + 1) / parts;
    largest = std::max(largest, boundaries.closing[end] - boundaries.opening[begin]);
  }
  return largest;
}

void check_balance_costs(std::string_view name, std::span<const double> values, size_t first) {
  for (size_t item = first; item < values.size(); ++item) {
    if (!is_cost(values[item])) {
      fail<ArgumentError>("balance: ", name, "[", item, "] is ", values[item],
                          " but must be from 0 to 1e100.");
    }
  }
}

void check_balance_sizes(size_t items, size_t cuts, int parts) {
  if (parts < 1 || std::cmp_greater(parts, items)) {
    fail<ArgumentError>("balance: ", counted(items, "item"), " cannot be split into ",
                        counted(parts, "part"), ". Ask for at least 1 and at most one per item.");
  }
  if (cuts != 0 && cuts != items) {
    fail<ArgumentError>("balance: ", counted(cuts, "cut cost"), " for ", counted(items, "item"),
                        ". Pass one per item, or none.");
  }
  if (items > kMaxBalanceCells / parts) {
    fail<ArgumentError>("balance: ", items, " items times ", parts, " parts is over the limit of ",
                        kMaxBalanceCells, ". Merge small items or use fewer parts.");
  }
}

}  // namespace

std::vector<size_t> balance(std::span<const double> costs, std::span<const double> cut_costs,
                            int parts) {
  check_balance_sizes(costs.size(), cut_costs.size(), parts);
  check_balance_costs("costs", costs, 0);
  check_balance_costs("cut_costs", cut_costs, 1);
  const Boundaries boundaries(costs, cut_costs);
  const auto largest = [](double score, double run) { return std::max(score, run); };
  const auto squares = [](double score, double run) { return score + (run * run); };
  const double cap =
      best_split(boundaries, parts, largest_equal_run(boundaries, parts), largest).score;
  // Runs that differ only by rounding are equally large, and the squares decide between them.
  return best_split(boundaries, parts, cap * (1 + 1e-12), squares).starts;
}

}  // namespace headrace::schedule
