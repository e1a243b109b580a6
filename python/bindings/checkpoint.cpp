// Checkpoints. They are written and read without the GIL, which only the optimizer needs.
#include "bindings.h"

#include <ATen/core/jit_type.h>
#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>

#include "headrace/checkpoint/checkpoint.h"
#include "headrace/checkpoint/export.h"
#include "headrace/checkpoint/plain.h"
#include "headrace/pipeline/engine.h"

namespace headrace::python {
namespace {

using checkpoint::Fields;
using checkpoint::NamedTensors;
using checkpoint::OptimizerState;

// `value` holds only what `Fields` may.
c10::IValue to_field(py::handle value) {
  if (value.is_none()) return {};
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::int_>(value)) return value.cast<int64_t>();
  if (py::isinstance<py::float_>(value)) return value.cast<double>();
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  if (py::isinstance(value, py::module_::import("torch").attr("Tensor"))) {
    return value.cast<at::Tensor>();
  }
  if (py::isinstance<py::dict>(value)) {
    c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
    for (const auto& [key, item] : value.cast<py::dict>()) {
      dict.insert(to_field(key), to_field(item));
    }
    return dict;
  }
  c10::impl::GenericList items(c10::AnyType::get());
  for (const py::handle item : value) items.push_back(to_field(item));
  if (py::isinstance<py::tuple>(value)) return c10::ivalue::Tuple::create(items.vec());
  return items;
}

py::object from_field(const c10::IValue& value) {
  if (value.isNone()) return py::none();
  if (value.isBool()) return py::cast(value.toBool());
  if (value.isInt()) return py::cast(value.toInt());
  if (value.isDouble()) return py::cast(value.toDouble());
  if (value.isString()) return py::cast(value.toStringRef());
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isGenericDict()) {
    py::dict dict;
    for (const auto& item : value.toGenericDict()) {
      dict[from_field(item.key())] = from_field(item.value());
    }
    return dict;
  }
  py::list items;
  for (const c10::IValue& item :
       value.isTuple() ? value.toTupleRef().elements().asArrayRef() : value.toListRef()) {
    items.append(from_field(item));
  }
  return value.isTuple() ? py::object(py::tuple(items)) : items;
}

Fields to_fields(const py::dict& dict) {
  Fields fields;
  for (const auto& [key, value] : dict) fields[key.cast<std::string>()] = to_field(value);
  return fields;
}

py::object from_fields(const std::optional<Fields>& fields) {
  if (!fields) return py::none();
  py::dict dict;
  for (const auto& [key, value] : *fields) dict[py::str(key)] = from_field(value);
  return dict;
}

OptimizerState read_optimizer(py::handle source) {
  using Members = std::vector<std::pair<at::Tensor, py::dict>>;
  const py::gil_scoped_acquire gil;
  OptimizerState state;
  for (const py::handle group : source.attr("get")()) {
    const auto [kind, options, members] = group.cast<std::tuple<std::string, py::dict, Members>>();
    state.groups.push_back({.options = to_fields(options), .kind = kind});
    for (const auto& [parameter, fields] : members) {
      state.groups.back().members.push_back({.parameter = parameter, .state = to_fields(fields)});
    }
  }
  return state;
}

void give_optimizer(py::handle source, const char* method, const OptimizerState& state) {
  const py::gil_scoped_acquire gil;
  py::list groups;
  for (const OptimizerState::Group& group : state.groups) {
    py::list states;
    for (const auto& member : group.members) states.append(from_fields(member.state));
    groups.append(py::make_tuple(from_fields(group.options), states));
  }
  source.attr(method)(groups);
}

checkpoint::Extras to_extras(py::handle source) {
  using Bytes = checkpoint::Extras::Bytes;
  const auto giver = [source](const char* method) {
    return [source, method](const Bytes& extras) {
      const py::gil_scoped_acquire gil;
      source.attr(method)(std::map<std::string, py::bytes>(extras.begin(), extras.end()));
    };
  };
  const auto get = [source] {
    const py::gil_scoped_acquire gil;
    return source.attr("get")().cast<Bytes>();
  };
  return {get, source.attr("names").cast<std::vector<std::string>>(), giver("check"), giver("set")};
}

// So that ranks whose own arguments are in order do not wait for this one.
void fail_in_team(pipeline::Engine& engine, checkpoint::Request& request,
                  const std::exception_ptr& error) {
  const py::gil_scoped_release released;
  engine.with_team(request.caller, request.entries,
                   [&](const checkpoint::Team&) { std::rethrow_exception(error); });
}

// `source` is a `headrace._checkpoint.Request`, and must outlive the result.
checkpoint::Request to_request(py::handle source, pipeline::Engine* engine) {
  checkpoint::Request request{
      .caller = source.attr("caller").cast<std::string>(),
      .entries = checkpoint::entries_of(source.attr("tensors").cast<NamedTensors>())};
  try {
    request.folder = source.attr("folder")().cast<std::filesystem::path>();
  } catch (...) {
    if (engine) fail_in_team(*engine, request, std::current_exception());
    throw;
  }
  request.extras = to_extras(source.attr("extras"));
  request.hub_files = source.attr("hub_files").cast<decltype(request.hub_files)>();
  const py::handle optimizer = source.attr("optimizer");
  if (optimizer.is_none()) return request;
  request.optimizer = {
      .get = [optimizer] { return read_optimizer(optimizer); },
      .check = [optimizer](const auto& state) { give_optimizer(optimizer, "check", state); },
      .set = [optimizer](const auto& state) { give_optimizer(optimizer, "set", state); }};
  return request;
}

void bind_export(py::module_& module) {
  using checkpoint::ExportWriter;
  using Group = pipeline::Engine::NamedTensors;
  const py::call_guard<py::gil_scoped_release> released;
  py::class_<ExportWriter>(module, "ExportWriter")
      .def(py::init<std::string, std::filesystem::path, const NamedTensors&, int64_t>())
      .def("write", &ExportWriter::write, released)
      .def("commit", &ExportWriter::commit, released);
  module.def("show", [](pipeline::Engine& engine, py::handle source, const py::list& lists,
                        const py::function& visit) {
    const pipeline::Call call = to_call(source);
    std::vector<Group> groups;
    for (const py::handle each : lists) groups.push_back(to_named(each.cast<py::iterable>()));
    const py::gil_scoped_release unlocked;
    engine.show(call, groups, [&](size_t index, const Group& wholes) {
      const py::gil_scoped_acquire gil;
      py::dict tensors;
      for (const auto& [name, tensor] : wholes) tensors[py::str(name)] = tensor;
      visit(index, tensors);
    });
  });
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  module.attr("LOSS_PREFIX") = checkpoint::kLossPrefix;
  bind_export(module);
  py::class_<checkpoint::LazyTensor>(module, "LazyTensor")
      .def(py::init<at::Tensor, std::function<at::Tensor()>>())
      .def_readonly("outline", &checkpoint::LazyTensor::outline)
      .def(
          "read", [](const checkpoint::LazyTensor& self) { return self.read(); },
          py::call_guard<py::gil_scoped_release>());
  module.def("stored_tensors", &checkpoint::stored_tensors);
  module.def("save", [](pipeline::Engine& engine, py::handle source, bool in_background) {
    checkpoint::Request request = to_request(source, &engine);
    const py::gil_scoped_release released;
    engine.save(std::move(request), in_background);
  });
  module.def("load", [](pipeline::Engine* engine, py::handle source) {
    checkpoint::Request request = to_request(source, engine);
    const py::gil_scoped_release released;
    return engine ? engine->load(std::move(request)) : checkpoint::load(request);
  });
  module.def("is_checkpoint", &is_checkpoint, py::arg("path"),
             "Whether a save to `path` has ever finished.");
}

}  // namespace headrace::python
