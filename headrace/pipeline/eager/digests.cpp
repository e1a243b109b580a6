#include "headrace/pipeline/eager/digests.h"

#include <algorithm>
#include <string>
#include <utility>

#include "headrace/graph/shapes.h"
#include "headrace/graph/signature.h"

namespace headrace::pipeline {
namespace {

bool may_include_rows(const c10::Argument& formal) {
  const std::string& name = formal.name();
  return name == "size" || name == "stride" || name == "output_size" || name == "N";
}

}  // namespace

uint64_t digest_numbers(const graph::Operator& op, const graph::Stack& arguments) {
  graph::Signature numbers;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    const bool is_wrapped =
        value.isTensor() && value.toTensor().defined() && !graph::is_operand(value.toTensor());
    const bool is_scalar =
        value.isInt() && op.schema().arguments()[i].type()->kind() == c10::TypeKind::NumberType;
    if (is_wrapped || value.isDouble() || (is_scalar && value.toInt() != 1))
      numbers.add(value, /*with_numbers=*/true);
  }
  const std::string bytes = std::move(numbers).take();
  return bytes.empty() ? 0 : std::hash<std::string>()(bytes);
}

uint64_t digest_settings(const graph::Operator& op, const graph::Stack& arguments) {
  graph::Signature settings;
  settings.add(op);
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    if ((value.isInt() || value.isIntList() || value.isBool() || value.isString()) &&
        !may_include_rows(op.schema().arguments()[i]))
      settings.add(value, /*with_numbers=*/true);
  }
  return std::hash<std::string>()(std::move(settings).take());
}

bool mentions_rows(const graph::Operator& op, const graph::Stack& arguments, int64_t rows) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& formal = op.schema().arguments()[i];
    if (formal.name().starts_with("dim") || formal.name() == "N") continue;
    if (arguments[i].isInt() && arguments[i].toInt() == rows) return true;
    if (!arguments[i].isIntList()) continue;
    const std::vector<int64_t> list = arguments[i].toIntVector();
    // Two rows also fit a size that stands for the halves of the batch.
    const bool skips_first = formal.name() == "size" && !list.empty() && rows != 2;
    if (std::find(list.begin() + (skips_first ? 1 : 0), list.end(), rows) != list.end())
      return true;
  }
  return false;
}

}  // namespace headrace::pipeline
