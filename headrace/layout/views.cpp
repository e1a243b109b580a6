#include "headrace/layout/views.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <numeric>
#include <ostream>
#include <span>

#include "headrace/base/error.h"
#include "headrace/layout/layout.h"

namespace headrace::views {
namespace {

using Arguments = std::vector<Sizes>;
using layout::product_of;

Dim flatten_of(DimMap dims) {
  if (dims.size() > 1) return Flatten(std::move(dims));
  return dims.empty() ? Dim() : dims[0];
}

DimMap inputs_between(int64_t first, int64_t end) {
  DimMap map;
  for (int64_t dim = first; dim < end; ++dim) map.push_back(InputDim(dim));
  return map;
}

// The input's dimensions, after as many new ones as make `count`.
DimMap padded(const Sizes& shape, size_t count) {
  DimMap map = inputs_between(0, std::ssize(shape));
  map.insert(map.begin(), std::max(count, shape.size()) - shape.size(), Singleton());
  return map;
}

// A tensor with no dimensions accepts 0 and -1.
int64_t wrapped(int64_t dim, size_t dims) {
  const auto count = std::max<int64_t>(static_cast<int64_t>(dims), 1);
  if (dim < -count || dim >= count) {
    fail<ArgumentError>("dimension ", dim, " is not between ", -count, " and ", count - 1, '.');
  }
  return dim < 0 ? dim + count : dim;
}

Sizes distinct(Sizes dims, size_t count) {
  for (int64_t& dim : dims) dim = wrapped(dim, count);
  for (const int64_t dim : dims) {
    if (std::ranges::count(dims, dim) > 1) fail<ArgumentError>("dimension ", dim, " is repeated.");
  }
  return dims;
}

Sizes all_of(const Arguments& arguments) {
  Sizes all;
  for (const Sizes& each : arguments) all.insert(all.end(), each.begin(), each.end());
  return all;
}

Sizes numbers(const Arguments& arguments, size_t least, size_t most) {
  Sizes all = all_of(arguments);
  if (all.size() < least || all.size() > most) {
    fail<ArgumentError>("it takes ", least == most ? "" : "at most ", counted(most, "number"),
                        " after the shape, and got ", all.size(), '.');
  }
  return all;
}

void check_shape(const Sizes& shape) {
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) {
    fail<ArgumentError>("shape [", join(shape), "] has a negative size.");
  }
}

Sizes inferred(const Sizes& from, Sizes to) {
  const auto refuse = [&, asked = to] {
    fail<ArgumentError>("shape [", join(from), "] cannot become [", join(asked),
                        "]. Keep the number of elements, with at most one size of -1.");
  };
  if (const auto free = std::ranges::find(to, -1); free != to.end()) {
    *free = 1;
    if (product_of(to) <= 0) refuse();
    *free = product_of(from) / product_of(to);
  }
  if (std::ranges::any_of(to, [](int64_t size) { return size < 0; })) refuse();
  if (product_of(from) != product_of(to)) refuse();
  return to;
}

// How many leading sizes of each side make the next group. Neither side has a 1.
std::pair<size_t, size_t> next_group(std::span<const int64_t> from, std::span<const int64_t> to) {
  if (std::ranges::equal(from, to)) return {1, 1};
  std::pair<size_t, size_t> taken{1, 1};
  int64_t left = from[0];
  int64_t right = to[0];
  while (left != right && left != 0 && right != 0) {
    left < right ? left *= from[taken.first++] : right *= to[taken.second++];
  }
  // Past a 0, products say nothing.
  return left == 0 || right == 0 ? std::pair(from.size(), to.size()) : taken;
}

DimMap reshaped(const Sizes& shape, const Arguments& arguments) {
  const Sizes target = inferred(shape, all_of(arguments));
  DimMap inputs;
  Sizes from;
  Sizes to;
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    if (shape[dim] == 1) continue;
    inputs.push_back(InputDim(dim));
    from.push_back(shape[dim]);
  }
  std::ranges::remove_copy(target, std::back_inserter(to), 1);
  DimMap map;
  for (size_t used = 0; map.size() < to.size();) {
    const auto rest = std::span(to).subspan(map.size());
    const auto [members, results] = next_group(std::span(from).subspan(used), rest);
    const Dim group = flatten_of({inputs.begin() + used, inputs.begin() + used + members});
    const Sizes group_shape(rest.begin(), rest.begin() + results);
    for (int64_t id = 0; id < std::ssize(group_shape); ++id) {
      map.push_back(results == 1 ? group : Split(group, group_shape, id));
    }
    used += members;
  }
  for (int64_t dim = 0; dim < std::ssize(target); ++dim) {
    if (target[dim] == 1) map.insert(map.begin() + dim, Singleton());
  }
  return map;
}

template <size_t Count>
DimMap at_least(const Sizes& shape, const Arguments& arguments) {
  numbers(arguments, 0, 0);
  DimMap map = padded(shape, std::min<size_t>(Count, 2));
  if (map.size() < Count) map.push_back(Singleton());
  return map;
}

void check_no_fewer(const Sizes& sizes, const Sizes& shape) {
  if (sizes.size() >= shape.size()) return;
  fail<ArgumentError>('[', join(sizes), "] has fewer dimensions than shape [", join(shape), "].");
}

DimMap expanded(const Sizes& shape, const Arguments& arguments) {
  const Sizes sizes = all_of(arguments);
  check_no_fewer(sizes, shape);
  DimMap map = padded(shape, sizes.size());
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    const bool is_new = map[dim] == Singleton();
    const int64_t size = is_new ? 1 : shape[map[dim].number];
    if (sizes[dim] == size || (sizes[dim] == -1 && !is_new)) continue;
    if (size != 1 || sizes[dim] < 0) {
      fail<ArgumentError>("shape [", join(shape), "] cannot expand to [", join(sizes),
                          "]. Only a size of 1 can grow, and only an existing one can be -1.");
    }
    map[dim] = Broadcast(map[dim], sizes[dim]);
  }
  return map;
}

DimMap flattened(const Sizes& shape, const Arguments& arguments) {
  const Sizes given = numbers(arguments, 0, 2);
  const int64_t first = wrapped(given.empty() ? 0 : given[0], shape.size());
  const int64_t last = wrapped(given.size() < 2 ? -1 : given[1], shape.size());
  if (first > last) fail<ArgumentError>("dimension ", first, " comes after ", last, '.');
  if (shape.empty()) return {Singleton()};
  DimMap map = inputs_between(0, std::ssize(shape));
  map[first] = flatten_of(inputs_between(first, last + 1));
  map.erase(map.begin() + first + 1, map.begin() + last + 1);
  return map;
}

DimMap raveled(const Sizes& shape, const Arguments& arguments) {
  numbers(arguments, 0, 0);
  return flattened(shape, {});
}

DimMap moved(const Sizes& shape, const Arguments& arguments) {
  if (arguments.size() != 2 || arguments[0].size() != arguments[1].size()) {
    fail<ArgumentError>("it takes a source and a destination of the same length.");
  }
  const Sizes sources = distinct(arguments[0], shape.size());
  const Sizes places = distinct(arguments[1], shape.size());
  DimMap map;
  int64_t next = 0;
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    while (std::ranges::count(sources, next) > 0) ++next;
    const auto place = std::ranges::find(places, dim);
    map.push_back(InputDim(place != places.end() ? sources[place - places.begin()] : next++));
  }
  return map;
}

DimMap permuted(const Sizes& shape, const Arguments& arguments) {
  DimMap map;
  for (const int64_t dim : distinct(numbers(arguments, shape.size(), shape.size()), shape.size())) {
    map.push_back(InputDim(dim));
  }
  return map;
}

DimMap repeated(const Sizes& shape, const Arguments& arguments) {
  const Sizes times = all_of(arguments);
  check_no_fewer(times, shape);
  check_shape(times);
  DimMap map = padded(shape, times.size());
  for (size_t dim = 0; dim < times.size(); ++dim) {
    if (times[dim] == 1) continue;
    const bool is_new = map[dim] == Singleton();
    map[dim] = is_new ? Dim(Broadcast(map[dim], times[dim])) : Repeat(map[dim], times[dim]);
  }
  return map;
}

DimMap tiled(const Sizes& shape, const Arguments& arguments) {
  Sizes times = all_of(arguments);
  times.insert(times.begin(), std::max(shape.size(), times.size()) - times.size(), 1);
  return repeated(shape, {times});
}

DimMap squeezed(const Sizes& shape, const Arguments& arguments) {
  const Sizes dims = distinct(all_of(arguments), shape.size());
  DimMap map = inputs_between(0, std::ssize(shape));
  std::erase_if(map, [&](const Dim& dim) {
    return shape[dim.number] == 1 &&
           (arguments.empty() || std::ranges::count(dims, dim.number) > 0);
  });
  return map;
}

DimMap transposed(const Sizes& shape, const Arguments& arguments) {
  const Sizes dims = numbers(arguments, 2, 2);
  const int64_t first = wrapped(dims[0], shape.size());
  const int64_t second = wrapped(dims[1], shape.size());
  DimMap map = inputs_between(0, std::ssize(shape));
  if (!map.empty()) std::swap(map[first], map[second]);
  return map;
}

DimMap unsqueezed(const Sizes& shape, const Arguments& arguments) {
  DimMap map = inputs_between(0, std::ssize(shape));
  map.insert(map.begin() + wrapped(numbers(arguments, 1, 1)[0], shape.size() + 1), Singleton());
  return map;
}

using ViewRule = DimMap (*)(const Sizes&, const Arguments&);

const std::map<std::string_view, ViewRule>& view_rules() {
  static const std::map<std::string_view, ViewRule> rules{{"atleast_1d", at_least<1>},
                                                          {"atleast_2d", at_least<2>},
                                                          {"atleast_3d", at_least<3>},
                                                          {"broadcast_to", expanded},
                                                          {"expand", expanded},
                                                          {"flatten", flattened},
                                                          {"movedim", moved},
                                                          {"permute", permuted},
                                                          {"ravel", raveled},
                                                          {"repeat", repeated},
                                                          {"reshape", reshaped},
                                                          {"squeeze", squeezed},
                                                          {"tile", tiled},
                                                          {"transpose", transposed},
                                                          {"unsqueeze", unsqueezed},
                                                          {"view", reshaped}};
  return rules;
}

DimMap apply_rule(std::string_view caller, ViewRule rule, const Sizes& shape,
                  const Arguments& arguments) {
  try {
    check_shape(shape);
    return rule(shape, arguments);
  } catch (const ArgumentError& error) {
    fail<ArgumentError>(caller, ": ", error.what());
  }
}

}  // namespace

DimMap view_groups(const Sizes& from_shape, Sizes to_shape) {
  return apply_rule("view_groups", reshaped, from_shape, {std::move(to_shape)});
}

DimMap dim_map(std::string_view op_name, const Sizes& shape, const Arguments& arguments) {
  const auto rule = view_rules().find(op_name);
  if (rule == view_rules().end()) {
    std::vector<std::string_view> names;
    for (const auto& each : view_rules()) names.push_back(each.first);
    fail<ArgumentError>("dim_map: \"", op_name, "\" has no view rule. Choose from ", join(names),
                        '.');
  }
  return apply_rule(concat("dim_map of ", op_name), rule->second, shape, arguments);
}

std::ostream& operator<<(std::ostream& out, const Dim& dim) {
  constexpr std::array kNames{"InputDim", "Singleton", "Broadcast", "Repeat", "Flatten", "Split"};
  out << kNames[static_cast<size_t>(dim.kind)] << '(' << join(dim.inputs);
  if (dim.kind == Dim::Kind::split) out << ", [" << join(dim.group_shape) << ']';
  if (dim.kind != Dim::Kind::singleton && dim.kind != Dim::Kind::flatten) {
    out << (dim.inputs.empty() ? "" : ", ") << dim.number;
  }
  return out << ')';
}

}  // namespace headrace::views

namespace headrace::layout {
namespace {

using views::Dim;

Sizes inputs_of(const std::vector<Dim>& dims) {
  Sizes inputs;
  for (const Dim& dim : dims) {
    if (dim.kind == Dim::Kind::input_dim) inputs.push_back(dim.number);
    std::ranges::copy(inputs_of(dim.inputs), std::back_inserter(inputs));
  }
  return inputs;
}

std::optional<Division> member_of(Division group, const Sizes& shape, int64_t id) {
  for (int64_t i = 0; i + 1 < std::ssize(shape); ++i) {
    auto halves = unflattened(group, shape[i]);
    if (!halves) return std::nullopt;
    if (i == id) return std::move(halves->first);
    group = std::move(halves->second);
  }
  return group;
}

// Nothing if data would have to move.
std::optional<Division> division_under(const Dim& dim, int64_t size, const Layout& input) {
  if (dim.kind == Dim::Kind::input_dim) return input.dims[dim.number];
  Division group;
  for (const int64_t member : inputs_of(dim.inputs)) group = joined(group, input.dims[member]);
  if (!is_divided(group)) return undivided(size);
  if (dim.kind == Dim::Kind::broadcast || dim.kind == Dim::Kind::repeat) return std::nullopt;
  // Every rank's shard of an empty group is empty, and so is the whole.
  if (size_of(group) == 0) return undivided(size);
  if (dim.kind == Dim::Kind::flatten) return group;
  return member_of(group, dim.group_shape, dim.number);
}

// Takes away the innermost cut of those dimensions.
void loosen(Layout& layout, Sizes dims) {
  std::erase_if(dims, [&](int64_t dim) { return !is_divided(layout.dims[dim]); });
  Division& division = layout.dims[dims.back()];
  const Part last = parts_of(division).back();
  division = keeping(division, [&](const Part& part) { return part != last; });
}

}  // namespace

ViewLayouts follow_view(const Layout& input, const views::DimMap& map, const Sizes& sizes) {
  ViewLayouts layouts{.input = input, .output = input};
  const Sizes used = inputs_of(map);
  for (int64_t dim = 0; dim < std::ssize(input.dims); ++dim) {
    if (std::ranges::count(used, dim) > 0) continue;
    layouts.input.dims[dim] = undivided(size_of(input.dims[dim]));
  }
  std::vector<Division>& output = layouts.output.dims;
  for (output.clear(); output.size() < map.size();) {
    const Dim& dim = map[output.size()];
    if (auto division = division_under(dim, sizes[output.size()], layouts.input)) {
      output.push_back(std::move(*division));
    } else {
      loosen(layouts.input, inputs_of({dim}));
      output.clear();
    }
  }
  return layouts;
}

ViewLayouts follow_slice(const Layout& input, size_t dim, int64_t start, int64_t length,
                         int64_t step) {
  ViewLayouts layouts{.input = input, .output = input};
  Division division = input.dims[dim];
  const int64_t size = size_of(division);
  if (length == size) return layouts;
  // Whole blocks of an outer factor that is not cut are on every rank.
  const int64_t block = size / division[0].size;
  if (division[0].parts.empty() && step == 1 && length > 0 && start % block == 0 &&
      length % block == 0) {
    division[0].size = length / block;
    layouts.output.dims[dim] = simplified(division);
  } else {
    layouts.input.dims[dim] = undivided(size);
    layouts.output.dims[dim] = undivided(length);
  }
  return layouts;
}

}  // namespace headrace::layout
