#include <utility>
#include <vector>

#include "headrace/runtime/facts.h"
#include "headrace/runtime/record_json.h"

namespace headrace::runtime {

// NOLINTNEXTLINE(misc-use-internal-linkage): found through its argument's namespace
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fact, about, subject, value)

HEADRACE_RECORD(uint64_t)
HEADRACE_RECORD(std::vector<double>)
HEADRACE_RECORD(std::vector<std::string>)
HEADRACE_RECORD(std::pair<uint64_t, std::string>)
HEADRACE_RECORD(Facts)

}  // namespace headrace::runtime
