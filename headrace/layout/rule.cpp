#include "headrace/layout/rule.h"

#include <algorithm>

#include "headrace/base/error.h"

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

}  // namespace headrace::layout
