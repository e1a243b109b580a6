// What JSON has no word for is an object with one key: "tensor", "tuple", "dict" or "float".
#include "headrace/checkpoint/fields.h"

#include <ATen/core/jit_type.h>

#include <cmath>
#include <cstdlib>

namespace headrace::checkpoint {
namespace {

Json encode_value(const c10::IValue& value, const std::string& name, const KeepTensor& keep);

Json encode_items(c10::ArrayRef<c10::IValue> items, const std::string& name,
                  const KeepTensor& keep) {
  Json array = Json::array();
  for (const c10::IValue& item : items) {
    array.push_back(encode_value(item, concat(name, '/', array.size()), keep));
  }
  return array;
}

Json encode_value(const c10::IValue& value, const std::string& name, const KeepTensor& keep) {
  if (value.isNone()) return nullptr;
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isString()) return value.toStringRef();
  if (value.isDouble() && std::isfinite(value.toDouble())) return value.toDouble();
  if (value.isDouble()) return {{"float", concat(value.toDouble())}};
  if (value.isTensor()) return {{"tensor", keep(name, value.toTensor())}};
  if (value.isList()) return encode_items(value.toListRef(), name, keep);
  if (value.isTuple()) {
    return {{"tuple", encode_items(value.toTupleRef().elements().asArrayRef(), name, keep)}};
  }
  Fields fields;
  for (const auto& item : value.toGenericDict()) fields[item.key().toStringRef()] = item.value();
  return {{"dict", encode_fields(fields, name, keep)}};
}

c10::IValue decode_value(const Json& value, const std::string& field, const FetchTensor& fetch);

c10::impl::GenericList decode_items(const Json& items, const std::string& field,
                                    const FetchTensor& fetch) {
  c10::impl::GenericList list(c10::AnyType::get());
  for (const Json& item : items.get_ref<const Json::array_t&>()) {
    list.push_back(decode_value(item, field, fetch));
  }
  return list;
}

c10::IValue decode_value(const Json& value, const std::string& field, const FetchTensor& fetch) {
  if (value.is_null()) return {};
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  if (value.is_string()) return value.get<std::string>();
  if (value.is_array()) return decode_items(value, field, fetch);
  if (value.contains("tensor")) return fetch(value["tensor"].get<std::string>(), field);
  if (value.contains("float")) {
    return std::strtod(value["float"].get<std::string>().c_str(), nullptr);
  }
  if (value.contains("tuple")) {
    return c10::ivalue::Tuple::create(decode_items(value["tuple"], field, fetch).vec());
  }
  c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
  for (const auto& [key, item] : decode_fields(value.at("dict"), fetch)) dict.insert(key, item);
  return dict;
}

}  // namespace

Json encode_fields(const Fields& fields, const std::string& prefix, const KeepTensor& keep) {
  Json object = Json::object();
  for (const auto& [key, value] : fields) {
    object[key] = encode_value(value, concat(prefix, '/', key), keep);
  }
  return object;
}

Fields decode_fields(const Json& fields, const FetchTensor& fetch) {
  Fields decoded;
  for (const auto& [key, value] : members(fields)) decoded[key] = decode_value(value, key, fetch);
  return decoded;
}

}  // namespace headrace::checkpoint
