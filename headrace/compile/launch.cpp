#include "headrace/compile/launch.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "headrace/codegen/loop.h"

namespace headrace::compile {
namespace {

using codegen::Access;

Access access_of(const Walk& walk, const Launch& launch) {
  const int64_t stride = walk.strides.back();
  if (stride == 1 || launch.row_size() == 1) return Access::contiguous;
  if (stride != 0) return Access::strided;
  const bool moves = std::any_of(walk.strides.end() - launch.loop.row_depth, walk.strides.end(),
                                 [](int64_t each) { return each != 0; });
  return moves ? Access::repeated : Access::broadcast;
}

}  // namespace

int64_t Launch::row_size() const {
  return c10::multiply_integers(sizes.end() - loop.row_depth, sizes.end());
}

std::vector<int64_t> Launch::strides() const {
  std::vector<int64_t> all;
  for (const Walk& operand : operands)
    all.insert(all.end(), operand.strides.begin(), operand.strides.end());
  return all;
}

Addresses Launch::addresses(std::span<const Buffer> buffers, int64_t block,
                            const int32_t* positions) const {
  Addresses all;
  const auto add = [&](codegen::Type type) {
    const Walk& walk = operands[all.size()];
    if (walk.value == kPositions) {
      all.push_back(const_cast<int32_t*>(positions) + walk.offset);
      return;
    }
    const Buffer& buffer = *std::ranges::find(buffers, walk.value, &Buffer::value);
    all.push_back(buffer.data + (block * buffer.block_bytes) +
                  (walk.offset * codegen::bytes_of(type)));
  };
  for (const codegen::Operand& input : loop.inputs) add(input.type);
  for (const codegen::Output& output : loop.outputs) add(loop.body[output.value].type);
  return all;
}

int LaunchBuilder::load(const Walk& walk, codegen::Type type) {
  std::vector<codegen::Operand>& inputs = launch_.loop.inputs;
  size_t input = 0;
  while (input < inputs.size() && (launch_.operands[input] != walk || inputs[input].type != type))
    ++input;
  if (input == inputs.size()) {
    launch_.operands.push_back(walk);
    inputs.push_back({.type = type, .is_iota = walk.value == kPositions});
  }
  return add({.opcode = codegen::Opcode::load, .type = type, .a = static_cast<int>(input)});
}

Numbers Launch::numbers(std::span<const Buffer> buffers) const {
  Numbers all;
  for (const auto& [constant, value] : scalars) {
    const auto found =
        value == graph::kBlank ? buffers.end() : std::ranges::find(buffers, value, &Buffer::value);
    all.push_back(found != buffers.end() ? *reinterpret_cast<const double*>(found->data)
                                         : constant);
  }
  return all;
}

int LaunchBuilder::scalar(Scalar value, codegen::Type type) {
  const auto key = [](const Scalar& each) {
    return std::pair(std::bit_cast<uint64_t>(each.constant), each.value);
  };
  std::vector<Scalar>& scalars = launch_.scalars;
  const auto index = std::ranges::find(scalars, key(value), key) - scalars.begin();
  if (index == std::ssize(scalars)) scalars.push_back(value);
  return add({.opcode = codegen::Opcode::scalar, .type = type, .a = static_cast<int>(index)});
}

int LaunchBuilder::add(const codegen::Instruction& instruction) {
  const auto& [opcode, type, a, b, c] = instruction;
  const auto [entry, is_new] =
      known_.try_emplace({static_cast<int>(opcode), static_cast<int>(type), a, b, c},
                         static_cast<int>(launch_.loop.body.size()));
  if (is_new) launch_.loop.body.push_back(instruction);
  return entry->second;
}

void LaunchBuilder::store(const Walk& walk, int value, bool accumulates) {
  if (std::ranges::find(stores_, walk) != stores_.end()) return;
  stores_.push_back(walk);
  launch_.loop.outputs.push_back({.value = value, .accumulates = accumulates});
}

// `operands` have a stride for each loop of the nest, and the launch's for each of its own so far.
void LaunchBuilder::add_loop(size_t loop, bool may_merge, std::vector<Walk>& operands) {
  for (size_t i = 0; may_merge && i < operands.size(); ++i) {
    may_merge = launch_.operands[i].strides.back() == operands[i].strides[loop] * sizes_[loop];
  }
  if (!may_merge) launch_.sizes.push_back(1);
  launch_.sizes.back() *= sizes_[loop];
  for (size_t i = 0; i < operands.size(); ++i) {
    if (may_merge) launch_.operands[i].strides.pop_back();
    launch_.operands[i].strides.push_back(operands[i].strides[loop]);
  }
}

Launch LaunchBuilder::finish(const LoopNest& nest) && {
  using Role = LoopNest::Role;
  codegen::Loop& loop = launch_.loop;
  const bool reduces = codegen::reduces_rows(loop.body);
  launch_.operands.insert(launch_.operands.end(), stores_.begin(), stores_.end());
  std::vector<Walk> operands = launch_.operands;
  for (Walk& operand : launch_.operands) operand.strides.clear();
  size_t outside = 0;
  for (const Role role : {Role::summed, Role::plain, Role::row}) {
    if (role == Role::row && reduces) outside = launch_.sizes.size();
    for (size_t k = 0; k < nest.depth(); ++k) {
      const bool is_only_one = k + 1 == nest.depth() && launch_.sizes.empty();
      if (nest.role(k) != role || (sizes_[k] == 1 && !is_only_one)) continue;
      add_loop(k, launch_.sizes.size() > outside, operands);
    }
  }
  loop.depth = static_cast<int>(launch_.sizes.size());
  loop.row_depth = reduces ? loop.depth - static_cast<int>(outside) : 1;
  const Walk* walk = launch_.operands.data();
  for (codegen::Operand& input : loop.inputs) input.access = access_of(*walk++, launch_);
  for (codegen::Output& output : loop.outputs) output.access = access_of(*walk++, launch_);
  return std::move(launch_);
}

}  // namespace headrace::compile
