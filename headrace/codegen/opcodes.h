// What each opcode takes and gives, whichever language a loop is emitted in.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "headrace/codegen/loop.h"

namespace headrace::codegen {

constexpr std::size_t kOpcodeCount = static_cast<std::size_t>(Opcode::select) + 1;

/// Whether a table can be indexed by opcode.
template <class Entry>
constexpr bool lists_every_opcode(const std::array<Entry, kOpcodeCount>& table) {
  std::size_t position = 0;
  for (const Entry& entry : table) {
    if (static_cast<std::size_t>(entry.opcode) != position++) return false;
  }
  return true;
}

/// The enumerator's spelling.
std::string_view name_of(Opcode opcode);
std::string_view name_of(Type type);

/// The type that holds a narrow type's values exactly. Any other type is its own.
Type widened(Type type);
std::int64_t bytes_of(Type type);
bool is_floating(Type type);

/// Whether it is a function that costs much more than a load.
bool is_costly(Opcode opcode);
bool is_reduction(Opcode opcode);
bool reduces_rows(std::span<const Instruction> body);
bool sums_columns(const Loop& loop);

/// Whether the types of each instruction's arguments and result suit its opcode.
bool is_well_typed(std::span<const Instruction> body);

/// The instructions whose values this one reads, in order.
std::vector<int> arguments_of(const Instruction& instruction);

/// Throws `ArgumentError` unless every index is in range and every type suits its opcode.
void verify(const Loop& loop);

}  // namespace headrace::codegen
