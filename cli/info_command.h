// `headrace info`: what this installation was built for and will use.
#pragma once

#include <string>

namespace headrace::cli {

std::string run_info();

}  // namespace headrace::cli
