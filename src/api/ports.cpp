#include "ports.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <span>

#include "base/dtype.h"
#include "base/error.h"
#include "base/text.h"
#include "tempra/devices.hpp"

namespace tempra::api {
namespace {

using ir::Ints;
using ir::Port;
using Form = Port::Form;
using Tensors = std::vector<Tensor>;

[[noreturn]] void refuse(std::string_view expected, std::string_view found) {
  fail(ErrorCode::invalid_argument, "expected {}, found {}", expected, found);
}

std::string_view kind_text(const Tensor& tensor) {
  return tensor.kind() == Tensor::Kind::array      ? "a tensor"
         : tensor.kind() == Tensor::Kind::sequence ? "a sequence"
                                                   : "nothing";
}

Tensor on_host(const Tensor& tensor) {
  bool usable = tensor.device().is_host() && (tensor.data() != nullptr || tensor.size() == 0);
  return usable ? tensor : copy_to(tensor, {});
}

/// The same memory from element `first` on, under another shape.
Tensor part_of(const Tensor& whole, int64_t first, Ints shape) {
  if (element_count(shape) > whole.size() - first) {
    fail(ErrorCode::invalid_engine, "an output of shape {} does not fit its data",
         shape_text(shape));
  }
  return Tensor::view(whole.data<char>() + first * dtype_size(whole.dtype()), whole.dtype(),
                      std::move(shape), whole.device(), std::make_shared<Tensor>(whole));
}

Tensor joined(const Tensors& items, DType dtype, Ints shape) {
  Tensor all(dtype, std::move(shape));
  char* next = all.data<char>();
  for (const Tensor& item : items) next = std::copy_n(item.data<char>(), item.byte_size(), next);
  return all;
}

/// Zeros at the smallest sizes that the graph takes.
Tensor placeholder(const ir::Type& type) {
  Ints shape;
  for (const Dim& size : type.shape) shape.push_back(size.lower());
  Tensor tensor(type.dtype, shape);
  std::memset(tensor.data(), 0, tensor.byte_size());
  return tensor;
}

/// -1 stands for any size.
void check_shape(const Ints& found, const Ints& sizes, size_t item) {
  auto fits = [](int64_t size, int64_t wanted) { return wanted < 0 || size == wanted; };
  if (std::equal(found.begin(), found.end(), sizes.begin(), sizes.end(), fits)) return;
  auto text = [](int64_t size) { return size < 0 ? "?" : std::to_string(size); };
  refuse(fmt::format("items of shape [{}]", join(sizes, ",", text)),
         fmt::format("{} as item {}", shape_text(found), item));
}

Tensors pack_sequence(const Port& port, Tensors items, std::span<const ir::Type> types) {
  bool text = port.dtype == DType::string;
  Ints sizes = port.sizes;
  if (port.form == Form::stacked) {
    sizes = evaluate({types[0].shape.begin() + 1, types[0].shape.end() - text});
  }
  int64_t width = 1;
  for (size_t i = 0; i < items.size(); ++i) {
    items[i] = on_host(items[i]);
    if (port.ranked) check_shape(items[i].shape(), sizes, i);
    if (text) width = std::max(width, text_width(items[i]));
  }
  for (Tensor& item : items) item = text ? encode_text(item, width) : item;
  if (port.form == Form::stacked) {
    sizes.insert(sizes.begin(), std::ssize(items));
    if (text) sizes.push_back(width);
    return {joined(items, types[0].dtype, sizes)};
  }
  int64_t columns = types[1].shape[1].value();
  Tensor table(DType::int64, {std::ssize(items), columns});
  std::fill_n(table.data<int64_t>(), table.size(), 1);
  int64_t total = 0;
  for (int64_t i = 0; i < std::ssize(items); ++i) {
    const Ints& shape = items[i].shape();
    if (std::ssize(shape) >= columns) {
      refuse(fmt::format("items of rank {} or less", columns - 1 - text),
             fmt::format("rank {}", shape.size() - text));
    }
    int64_t* row = table.data<int64_t>() + i * columns;
    row[0] = std::ssize(shape);
    std::copy(shape.begin(), shape.end(), row + 1);
    total += items[i].size();
  }
  return {joined(items, types[0].dtype, {total}), table};
}

Tensors pack_value(const Port& port, const Tensor& given, std::span<const ir::Type> types) {
  bool sequence = port.form == Form::stacked || port.form == Form::packed;
  if (given.kind() != (sequence ? Tensor::Kind::sequence : Tensor::Kind::array)) {
    refuse(sequence ? "a sequence" : "a tensor", kind_text(given));
  }
  if (given.dtype() != port.dtype && !(sequence && given.items().empty())) {
    refuse(dtype_name(port.dtype), dtype_name(given.dtype()));
  }
  if (sequence) return pack_sequence(port, given.items(), types);
  if (port.dtype != DType::string) return {given};
  if (std::ssize(given.shape()) != types[0].rank() - 1) {
    refuse(fmt::format("strings of rank {}", types[0].rank() - 1), shape_text(given.shape()));
  }
  return {encode_text(on_host(given))};
}

Ints read_row(const int64_t* row, int64_t columns) {
  if (row[0] < 0 || row[0] >= columns) fail(ErrorCode::invalid_engine, "an output has a bad rank");
  return {row + 1, row + 1 + row[0]};
}

Tensor unpack_value(const Port& port, std::span<const Tensor> parts) {
  auto finish = [&](const Tensor& x) {
    return port.dtype == DType::string ? decode_text(on_host(x)) : x;
  };
  if (port.form == Form::tensor) return finish(parts[0]);
  if (port.form == Form::unranked) {
    Tensor row = on_host(parts[1]);
    return finish(part_of(parts[0], 0, read_row(row.data<int64_t>(), row.size())));
  }
  Tensors items;
  if (port.form == Form::list) {
    for (const Tensor& part : parts) items.push_back(finish(on_host(part)));
    return Tensor::sequence(port.dtype, std::move(items));
  }
  Tensor line = on_host(parts[0]);
  Tensor table = on_host(parts.back());
  int64_t first = 0;
  for (int64_t i = 0; i < table.shape()[0]; ++i) {
    Ints shape = port.form == Form::stacked
                     ? Ints(line.shape().begin() + 1, line.shape().end())
                     : read_row(table.data<int64_t>() + i * table.shape()[1], table.shape()[1]);
    items.push_back(finish(part_of(line, first, shape)));
    first += element_count(shape);
  }
  return Tensor::sequence(port.dtype, std::move(items));
}

}  // namespace

Ports::Ports(std::shared_ptr<const plan::Model> model, bool entropy) : model_(std::move(model)) {
  if (!entropy) return;
  std::random_device source;
  entropy_ = std::uniform_int_distribution<uint64_t>()(source);
}

TensorMap Ports::pack(const TensorMap& inputs) {
  const ir::Graph& graph = model_->graph;
  std::vector<std::string> names;
  for (const Port& port : model_->ports.inputs) {
    if (port.form != Form::random) names.push_back(port.name);
  }
  auto all_names = [&] { return names.empty() ? "none" : join(names, ", ", quote); };
  for (const auto& [name, tensor] : inputs) {
    if (std::count(names.begin(), names.end(), name) > 0) continue;
    fail(ErrorCode::invalid_argument, "the model has no input {}; its inputs are {}{}", quote(name),
         all_names(), model_->hint_to_feed(name));
  }
  TensorMap packed;
  for (const Port& port : model_->ports.inputs) {
    size_t first = packed.size();
    std::vector<ir::Type> types;
    for (int i = 0; i < port.parts - port.optional; ++i) {
      types.push_back(graph.type(graph.inputs[first + i]));
    }
    auto given = inputs.find(port.name);
    bool absent = given == inputs.end() || given->second.kind() == Tensor::Kind::none;
    Tensors parts;
    if (port.form == Form::random) {
      auto* state = parts.emplace_back(DType::uint64, Ints{2}).data<uint64_t>();
      state[0] = runs_++;
      state[1] = entropy_;
    } else if (absent && port.optional) {
      for (const ir::Type& type : types) parts.push_back(placeholder(type));
    } else if (given == inputs.end()) {
      fail(ErrorCode::invalid_argument, "input {} is missing; the model's inputs are {}",
           quote(port.name), all_names());
    } else {
      try {
        parts = pack_value(port, given->second, types);
      } catch (const Error& error) {
        fail(error.code(), "input {}: {}", quote(port.name), error.what());
      }
    }
    if (port.optional) parts.emplace_back(DType::uint8, Ints{!absent, 0});
    for (size_t i = 0; i < parts.size(); ++i)
      packed.emplace(graph.input_names[first + i], parts[i]);
  }
  return packed;
}

TensorMap Ports::unpack(const TensorMap& outputs) const {
  TensorMap values;
  auto name = model_->graph.output_names.begin();
  for (const Port& port : model_->ports.outputs) {
    Tensors parts;
    for (int i = 0; i < port.parts; ++i) parts.push_back(outputs.at(*name++));
    bool absent = port.optional && parts.back().shape()[0] == 0;
    parts.resize(parts.size() - port.optional);
    values.emplace(port.name, absent ? Tensor::none() : unpack_value(port, parts));
  }
  return values;
}

void Ports::require_plain_outputs() const {
  for (const Port& port : model_->ports.outputs) {
    if (port.form == Form::tensor && !port.optional && port.dtype != DType::string) continue;
    fail(ErrorCode::unsupported,
         "output {} is not a tensor of numbers with a fixed rank, so it cannot be written into the "
         "caller's memory; use run",
         quote(port.name));
  }
}

}  // namespace tempra::api
