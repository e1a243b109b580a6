// Python's descriptions of a call, as the library's. Their functions take the GIL themselves.
#include "bindings.h"

#include <c10/util/ScopeExit.h>

namespace headrace::python {
namespace {

graph::Result to_result(const py::object& result) {
  return {
      .outputs = result.attr("outputs").cast<Tensors>(),
      .structure = share(result.attr("structure")),
      .replaced = result.attr("replaced").cast<decltype(graph::Result::replaced)>(),
  };
}

// Calls a method of a Python object, from any thread.
template <class Result>
auto method_of(py::handle object, const char* name) {
  return [method = share(object.attr(name))](const auto&... arguments) {
    const py::gil_scoped_acquire gil;
    return borrow(method)(arguments...).template cast<Result>();
  };
}

// Autograd leaves a Python exception in the thread's state until it gets to fetch it, so that state
// must outlast each call.
std::shared_ptr<void> attach_thread() {
  const PyGILState_STATE before = PyGILState_Ensure();
  return {PyEval_SaveThread(), [before](PyThreadState* state) {
            PyEval_RestoreThread(state);
            PyErr_Clear();
            PyGILState_Release(before);
          }};
}

// The code objects that this thread enters meanwhile, with their globals. A rank's thread has no
// profiler to displace.
py::dict code_entered_by(const std::function<void()>& run) {
  const Py_tracefunc note = [](PyObject* entered, PyFrameObject* frame, int event, PyObject*) {
    if (event != PyTrace_CALL) return 0;
    const py::handle own(reinterpret_cast<PyObject*>(frame));
    return PyDict_SetItem(entered, own.attr("f_code").ptr(), own.attr("f_globals").ptr());
  };
  py::dict entered;
  settle_async_exceptions();
  PyEval_SetProfile(note, entered.ptr());
  const auto stop = c10::make_scope_exit([] { PyEval_SetProfile(nullptr, nullptr); });
  const py::gil_scoped_release released;
  run();
  return entered;
}

// `source` is a `headrace._chain.Layer`.
detail::Layer to_layer(py::handle source) {
  detail::Layer layer{.name = source.attr("name").cast<std::string>(),
                      .parameters = source.attr("parameters").cast<detail::NamedTensors>(),
                      .skips = source.attr("skips").cast<std::vector<detail::Skips>>()};
  if (!source.attr("buffers")().cast<py::list>().empty()) {
    layer.buffers = method_of<detail::NamedTensors>(source, "buffers");
    layer.rebind_buffer = method_of<void>(source, "rebind_buffer");
  }
  return layer;
}

}  // namespace

graph::Subject to_subject(py::handle source) {
  graph::Subject subject{.state = to_named(source.attr("state"))};
  subject.parameters = source.attr("parameter_count").cast<size_t>();
  subject.run = [source](const Tensors& inputs) {
    const py::gil_scoped_acquire gil;
    return to_result(source.attr("run")(inputs));
  };
  const auto method = [source](const char* name) {
    return [source, name] {
      const py::gil_scoped_acquire gil;
      source.attr(name)();
    };
  };
  subject.collect_garbage = method("collect_garbage");
  subject.rewind = method("rewind");
  subject.locate = [source] {
    const py::gil_scoped_acquire gil;
    return source.attr("locate")().cast<std::string>();
  };
  return subject;
}

detail::Chain to_chain(py::handle source) {
  detail::Chain chain{.targets = source.attr("targets").cast<size_t>(),
                      .attach_thread = attach_thread};
  for (const py::handle layer : source.attr("layers")) chain.layers.push_back(to_layer(layer));
  chain.run = [run = share(source.attr("run"))](size_t begin, size_t end,
                                                const detail::Value& input) {
    const py::gil_scoped_acquire gil;
    const py::tuple output = borrow(run)(begin, end, input.tensors, borrow(input.structure));
    return detail::Value{.tensors = output[0].cast<Tensors>(), .structure = share(output[1])};
  };
  chain.attributes = method_of<detail::NamedTensors>(source, "attributes");
  if (source.attr("is_exact").cast<bool>()) {
    chain.watch = method_of<void>(source, "watch");
    chain.changed = method_of<std::string>(source, "changed");
  }
  if (source.attr("rewinds").cast<bool>()) {
    chain.save_attributes = [save = share(source.attr("save_attributes"))](size_t begin,
                                                                           size_t end) {
      const py::gil_scoped_acquire gil;
      return std::function<void()>(method_of<void>(borrow(save)(begin, end), "restore_modules"));
    };
  }
  chain.watch_code = [judge = share(source.attr("traits_of"))](const std::function<void()>& run) {
    const py::gil_scoped_acquire gil;
    const auto [measures, computes, has_threshold, has_counter] =
        borrow(judge)(code_entered_by(run)).cast<std::tuple<bool, bool, bool, bool>>();
    return detail::CodeTraits{measures, computes, has_threshold, has_counter};
  };
  chain.loss = [loss = method_of<Tensors>(source, "loss")](const detail::Value& output,
                                                           const Tensors& targets) {
    return loss(output.tensors, borrow(output.structure), targets);
  };
  chain.write_structure = [write = method_of<std::string>(source, "write_structure")](
                              const std::shared_ptr<const void>& structure) {
    return write(borrow(structure));
  };
  chain.read_structure = [read = share(source.attr("read_structure"))](const std::string& bytes) {
    const py::gil_scoped_acquire gil;
    return share(borrow(read)(py::bytes(bytes)));
  };
  return chain;
}

pipeline::Call to_call(py::handle source) {
  pipeline::Call call{
      .name = source.attr("name").cast<std::string>(),
      .subject = to_subject(source),
      .key = source.attr("key").cast<std::string>(),
      .has_loss_fn = source.attr("has_loss_fn").cast<bool>(),
      .is_whole = source.attr("is_whole").cast<bool>(),
      .is_verbatim = source.attr("is_verbatim").cast<bool>(),
  };
  for (const py::handle input : source.attr("inputs")) {
    auto [name, tensor, dim, is_given] =
        input.cast<std::tuple<std::string, at::Tensor, std::optional<int64_t>, bool>>();
    call.inputs.push_back(
        {.name = std::move(name), .tensor = std::move(tensor), .dim = dim, .is_given = is_given});
  }
  call.outline = [source] {
    const py::gil_scoped_acquire gil;
    return source.attr("outline")().cast<std::string>();
  };
  call.stored = [source] {
    const py::gil_scoped_acquire gil;
    return source.attr("stored")().cast<detail::NamedTensors>();
  };
  call.unchained = source.attr("unchained").cast<std::string>();
  if (!call.unchained.empty()) return call;
  call.chain = [source] {
    const py::gil_scoped_acquire gil;
    return to_chain(source.attr("chain")());
  };
  return call;
}

}  // namespace headrace::python
