#include "headrace/compile/report.h"

#include <ostream>

#include "headrace/base/text.h"

namespace headrace {

std::ostream& operator<<(std::ostream& out, const PassReport& report) {
  out << '(' << join(report.inputs) << "), " << counted(report.kernels.size(), "kernel") << ":\n";
  for (const std::string& step : report.steps) out << "  " << step << '\n';
  return out << "  return " << join(report.outputs);
}

std::ostream& operator<<(std::ostream& out, const CompileReport& report) {
  out << "forward" << report.forward << '\n';
  if (!report.backward.outputs.empty()) out << "backward" << report.backward << '\n';
  return out << "saved: " << counted(report.saved_bytes, "byte");
}

}  // namespace headrace
