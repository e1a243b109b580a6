#include "headrace/layout/propagation.h"

#include <algorithm>
#include <limits>
#include <set>

#include "headrace/base/error.h"
#include "headrace/layout/route.h"

namespace headrace::layout {
namespace {

constexpr std::string_view kEllipsis = "...";
constexpr std::string_view kArrow = "->";

std::vector<Labels> terms_of(std::string_view text) {
  std::vector<Labels> terms(1);
  for (const char each : text) {
    if (each == ',') {
      terms.emplace_back();
    } else if (each != ' ') {
      terms.back() += each;
    }
  }
  return terms;
}

// The sizes that the term's ellipsis stands for. Nothing if the term does not fit.
std::optional<Sizes> elided_sizes(const Labels& term, const Sizes& sizes) {
  const size_t at = term.find(kEllipsis);
  if (at == Labels::npos)
    return term.size() == sizes.size() ? std::optional(Sizes()) : std::nullopt;
  const size_t named = term.size() - kEllipsis.size();
  if (named > sizes.size()) return std::nullopt;
  return Sizes(sizes.begin() + at, sizes.end() - (named - at));
}

void broadcast_into(Sizes& common, const Sizes& sizes) {
  common.insert(common.begin(), std::max(common.size(), sizes.size()) - common.size(), 1);
  const size_t skipped = common.size() - sizes.size();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1) common[skipped + dim] = sizes[dim];
  }
}

void fill_ellipsis(Labels& term, const Sizes& sizes, const Sizes& common) {
  const size_t at = term.find(kEllipsis);
  if (at == Labels::npos) return;
  const size_t skipped = common.size() - sizes.size();
  Labels labels = numbered_labels(common.size()).substr(skipped);
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 1 && common[skipped + dim] != 1) labels[dim] = kWhole;
  }
  term.replace(at, kEllipsis.size(), labels);
}

}  // namespace

Labels numbered_labels(size_t count) {
  constexpr size_t kFirst = 128;
  Labels labels(count, kWhole);
  for (size_t i = 0; i < std::min(count, kFirst); ++i) labels[i] = static_cast<char>(kFirst + i);
  return labels;
}

std::optional<Rule> parse_rule(std::string_view text, const Shapes& shapes) {
  const size_t arrow = text.find(kArrow);
  Rule rule{.operands = terms_of(text.substr(0, arrow)),
            .results = terms_of(text.substr(arrow + kArrow.size()))};
  rule.operands.resize(std::min(rule.operands.size(), shapes.size()));
  std::vector<Sizes> elided(rule.operands.size());
  Sizes common;
  for (size_t i = 0; i < elided.size(); ++i) {
    if (!shapes[i]) {
      rule.operands[i].clear();
      continue;
    }
    const std::optional<Sizes> sizes = elided_sizes(rule.operands[i], *shapes[i]);
    if (!sizes) return std::nullopt;
    elided[i] = *sizes;
    broadcast_into(common, *sizes);
  }
  for (size_t i = 0; i < elided.size(); ++i) fill_ellipsis(rule.operands[i], elided[i], common);
  for (Labels& result : rule.results) fill_ellipsis(result, common, common);
  return rule;
}

std::string broadcasting_rule(size_t operands, size_t results) {
  return concat(join(std::vector(operands, kEllipsis), ","), kArrow,
                join(std::vector(results, kEllipsis), ","));
}

void check_rule(std::string_view text) {
  const size_t arrow = text.find(kArrow);
  const auto is_term = [](Labels term) {
    if (const size_t at = term.find(kEllipsis); at != Labels::npos)
      term.erase(at, kEllipsis.size());
    return std::ranges::all_of(term, [&](char each) {
      const bool is_letter = (each >= 'a' && each <= 'z') || (each >= 'A' && each <= 'Z');
      return each == kWhole || (is_letter && std::ranges::count(term, each) == 1);
    });
  };
  if (arrow == std::string_view::npos ||
      !std::ranges::all_of(terms_of(text.substr(0, arrow)), is_term) ||
      !std::ranges::all_of(terms_of(text.substr(arrow + kArrow.size())), is_term)) {
    fail<ArgumentError>('"', text, R"(" is no rule. Write a term for each tensor, as in )",
                        R"("ik,kj->ij", of distinct letters, "_" and at most one "...".)");
  }
}

namespace {

template <class Items, class Item>
bool holds(const Items& items, const Item& item) {
  return std::ranges::find(items, item) != std::ranges::end(items);
}

class Propagation {
 public:
  Propagation(const Rule& rule, const std::vector<Operand>& operands, const MeshShape& mesh)
      : rule_(rule), operands_(operands), mesh_(mesh) {
    for (size_t i = 0; i < operands.size(); ++i) {
      const size_t dims = operands[i].layout ? operands[i].layout->dims.size() : 0;
      const bool is_given = dims > 0 && i < rule.operands.size() && !rule.operands[i].empty();
      labels_.push_back(is_given ? rule.operands[i] : Labels(dims, kWhole));
      if (operands[i].is_written && operands[i].layout && !written_) written_ = i;
    }
  }

  std::optional<Solution> best() {
    if (!measure()) return std::nullopt;
    if (written_) return solve(*written_);
    std::optional<Solution> best;
    double least = std::numeric_limits<double>::infinity();
    std::set<std::optional<Layout>> tried;  // a long list has few layouts
    for (size_t leader = 0; leader < operands_.size() && least > 0; ++leader) {
      if (operands_.size() > kMostLeaders && !tried.insert(operands_[leader].layout).second)
        continue;
      Solution solution = solve(leader);
      if (const double cost = cost_of(solution); cost < least) {
        least = cost;
        best = std::move(solution);
      }
    }
    return best;
  }

 private:
  static constexpr size_t kMostLeaders = 8;

  [[nodiscard]] Multiple meaning_of(char label) const {
    const auto multiple = std::ranges::find(rule_.multiples, label, &Multiple::label);
    return multiple != rule_.multiples.end() ? *multiple : Multiple{label, label};
  }

  // Finds each label's size. False if two dimensions disagree on one.
  bool measure() {
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Sizes sizes = operands_[i].layout ? operands_[i].layout->sizes() : Sizes();
      if (sizes.size() != labels_[i].size()) return false;
      for (size_t dim = 0; dim < sizes.size(); ++dim) {
        const auto [label, base, outer, inner] = meaning_of(labels_[i][dim]);
        if (label == kWhole) continue;
        const int64_t size = sizes_.try_emplace(base, sizes[dim] / (outer * inner)).first->second;
        if (size * outer * inner != sizes[dim]) return false;
      }
    }
    return true;
  }

  // The axes along which the operands' pending sums pass through to the results.
  [[nodiscard]] Axes passing_axes() const {
    if (rule_.linear.empty() || (written_ && !holds(rule_.linear, *written_))) return 0;
    Axes axes = ~Axes{0};
    for (const size_t i : rule_.linear) {
      // A written operand stays as it is, and the others become terms of its sum.
      if (written_ && i != *written_) continue;
      const std::optional<Layout>& layout = operands_[i].layout;
      axes &= layout && layout->reduction == Reduction::sum ? layout->pending : 0;
    }
    return axes;
  }

  [[nodiscard]] bool is_in(const Labels& labels, char base) const {
    return std::ranges::any_of(labels, [&](char each) { return meaning_of(each).base == base; });
  }

  [[nodiscard]] bool is_reduced(char base) const {
    return std::ranges::any_of(rule_.results,
                               [&](const Labels& result) { return !is_in(result, base); });
  }

  [[nodiscard]] bool may_cut(char base) const {
    if (base == kWhole || holds(rule_.whole, base)) return false;
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (operands_[i].is_written && operands_[i].layout && !is_in(labels_[i], base)) return false;
    }
    return sizes_.at(base) > 0 || !is_reduced(base);
  }

  // How a dimension of that label divides the label's base.
  [[nodiscard]] Division base_division(const Multiple& meaning, const Division& division) const {
    if (meaning.label == meaning.base) return division;
    const int64_t size = sizes_.at(meaning.base);
    const auto blocks = unflattened(division, meaning.outer);
    const auto halves = blocks ? unflattened(blocks->second, size) : std::nullopt;
    return halves ? halves->first : undivided(size);
  }

  // Takes over the operand's cuts of labels that have none, as far as they fit with those taken.
  void adopt(size_t operand, Axes passing, std::map<char, Division>& chosen) const {
    for (size_t dim = 0; dim < labels_[operand].size(); ++dim) {
      const Multiple meaning = meaning_of(labels_[operand][dim]);
      if (!may_cut(meaning.base) || is_divided(chosen.at(meaning.base))) continue;
      const bool reduces = is_reduced(meaning.base);
      const auto fits = [&](const Part& part) {
        // Only a whole axis can be pending.
        if (has_axis(passing, part.axis) || (reduces && part.size != mesh_[part.axis]))
          return false;
        return std::ranges::all_of(chosen, [&](const auto& entry) {
          return std::ranges::all_of(parts_of(entry.second),
                                     [&](const Part& other) { return other.fits_with(part); });
        });
      };
      Division division =
          keeping(base_division(meaning, operands_[operand].layout->dims[dim]), fits);
      if (division.size() > 1 && holds(rule_.unbroken, meaning.base)) continue;
      chosen[meaning.base] = std::move(division);
    }
  }

  [[nodiscard]] Layout divided_by(const Labels& labels, const std::map<char, Division>& chosen,
                                  const Sizes& sizes) const {
    Layout layout;
    for (size_t dim = 0; dim < labels.size(); ++dim) {
      const Multiple meaning = meaning_of(labels[dim]);
      const auto base = chosen.find(meaning.base);
      layout.dims.push_back(
          base == chosen.end()
              ? undivided(sizes[dim])
              : joined(joined(undivided(meaning.outer), base->second), undivided(meaning.inner)));
    }
    return layout;
  }

  [[nodiscard]] Solution solve(size_t leader) const {
    const Axes passing = passing_axes();
    Solution solution;
    for (const auto& [label, size] : sizes_) solution.labels[label] = undivided(size);
    adopt(leader, passing, solution.labels);
    for (size_t i = 0; i < operands_.size() && !written_; ++i) adopt(i, passing, solution.labels);
    for (const Labels& labels : rule_.results) {
      Axes pending = passing;
      for (const auto& [label, division] : solution.labels) {
        if (is_in(labels, label)) continue;
        for (const Part& part : parts_of(division)) pending |= axis_bit(part.axis);
      }
      solution.results.push_back(
          divided_by(labels, solution.labels, Sizes(labels.size(), kUnknownSize))
              .with_pending(pending, rule_.reduction));
    }
    for (size_t i = 0; i < operands_.size(); ++i) {
      std::optional<Layout>& layout = solution.operands.emplace_back();
      if (!operands_[i].layout) continue;
      layout = divided_by(labels_[i], solution.labels, operands_[i].layout->sizes());
      if (holds(rule_.linear, i)) layout->pending = passing;
      if (holds(rule_.addends, i)) layout->pending = solution.results.at(0).pending;
    }
    return solution;
  }

  // A result that is left pending will be reduced.
  [[nodiscard]] double cost_of(const Solution& solution) const {
    double cost = 0;
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (!operands_[i].layout || holds(rule_.unread, i)) continue;
      cost += cost_of_route(*operands_[i].layout, *solution.operands[i], mesh_);
    }
    for (Layout result : solution.results) {
      std::ranges::replace(result.dims, undivided(kUnknownSize), undivided(1));
      cost += cost_of_route(result, result.with_pending(0), mesh_);
    }
    return cost;
  }

  const Rule& rule_;
  const std::vector<Operand>& operands_;
  const MeshShape& mesh_;
  std::vector<Labels> labels_;
  std::map<char, int64_t> sizes_;
  std::optional<size_t> written_;  // the first
};

}  // namespace

std::optional<Solution> propagate(const Rule& rule, const std::vector<Operand>& operands,
                                  const MeshShape& mesh) {
  return Propagation(rule, operands, mesh).best();
}

}  // namespace headrace::layout
