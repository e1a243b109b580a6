#include "headrace/layout/placement.h"

#include <iterator>
#include <ostream>

#include "headrace/base/text.h"

namespace headrace {
namespace {

std::string text_of(const FactorCut& cut) {
  std::vector<std::string> factors;
  factors.reserve(cut.factors.size());
  for (const int64_t size : cut.factors) {
    factors.push_back(concat(size, std::ssize(factors) == cut.index ? "*" : ""));
  }
  return concat("dim ", cut.dim, " as [", join(factors), ']',
                cut.ways != 0 ? concat(" by coordinate / ", cut.stride, " % ", cut.ways) : "",
                cut.order != 0 ? concat(" order ", cut.order) : "");
}

std::string text_of(const Replicate& /*replicate*/) { return "Replicate()"; }
std::string text_of(const Shard& shard) { return concat("Shard(", shard.dim, ')'); }
std::string text_of(const Partial& partial) { return concat("Partial(", partial.op, ')'); }

std::string text_of(const FactorShard& shard) {
  std::vector<std::string> cuts;
  cuts.reserve(shard.cuts.size());
  for (const FactorCut& cut : shard.cuts) cuts.push_back(text_of(cut));
  return concat("FactorShard(", join(cuts, "; "), ')');
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Placement& placement) {
  return out << std::visit([](const auto& each) { return text_of(each); }, placement);
}

std::ostream& operator<<(std::ostream& out, const Placements& placements) {
  return out << '[' << join(placements) << ']';
}

}  // namespace headrace
