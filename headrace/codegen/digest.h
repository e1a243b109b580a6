// Short names for long texts.
#pragma once

#include <string>
#include <string_view>

namespace headrace::codegen {

/// 32 hexadecimal digits, the same in every process. It detects accidents, not forgery.
std::string digest(std::string_view bytes);

}  // namespace headrace::codegen
