#include "plan/file.h"

#include <bit>
#include <cstring>

#include "base/dtype.h"
#include "base/error.h"
#include "engine_generated.h"
#include "ir/binary.h"
#include "plan/checksum.h"

namespace tempra::plan {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic("TEMPRA\0\0", 8);
constexpr uint64_t kAlignment = 256;
constexpr char kZeros[kAlignment] = {};

/// The index follows it, padded so that the data after that is aligned.
struct Header {
  char magic[8];
  uint64_t version;
  uint64_t index_size;
  uint64_t index_checksum;
  uint64_t data_size;
  uint64_t data_checksum;
};

std::string_view padding(uint64_t size) { return {kZeros, -size % kAlignment}; }

std::string_view bytes_of(const Tensor& tensor) {
  return {tensor.data<const char>(), tensor.byte_size()};
}

class Encoder {
 public:
  std::string_view index(const EngineFile& engine, const std::vector<uint64_t>& offsets) {
    const Model& model = *engine.model;
    auto graph = text(ir::to_binary(model.graph, [&](const Tensor& tensor) {
      return std::optional(model.find_weight(tensor));
    }));
    auto weights = list(model.weights, [&](const Weight& weight) {
      return stored::CreateWeight(out_, static_cast<int>(weight.tensor.dtype()),
                                  out_.CreateVector(weight.tensor.shape()),
                                  offsets[&weight - model.weights.data()], texts(weight.names));
    });
    auto plans = list(engine.plans, [&](const auto& plan) { return encode(*plan); });
    out_.Finish(
        stored::CreateIndex(out_, graph, model.region_flags, weights, plans, text(model.origin)));
    return {reinterpret_cast<const char*>(out_.GetBufferPointer()), out_.GetSize()};
  }

 private:
  template <typename T>
  using Offset = flatbuffers::Offset<T>;

  Offset<flatbuffers::String> text(const std::string& bytes) {
    if (out_.GetSize() + bytes.size() > FLATBUFFERS_MAX_BUFFER_SIZE / 2) {
      fail(ErrorCode::unsupported, "an engine file holds at most 1 GiB of graph and code");
    }
    return out_.CreateString(bytes);
  }

  template <typename Item, typename Encode>
  auto list(const std::vector<Item>& items, Encode encode)
      -> Offset<flatbuffers::Vector<decltype(encode(items[0]))>> {
    std::vector<decltype(encode(items[0]))> offsets;
    for (const Item& item : items) offsets.push_back(encode(item));
    return out_.CreateVector(offsets);
  }

  Offset<flatbuffers::Vector<Offset<flatbuffers::String>>> texts(
      const std::vector<std::string>& items) {
    return list(items, [&](const std::string& item) { return text(item); });
  }

  Offset<stored::Kernel> encode(const Kernel& kernel) {
    auto candidates = list(kernel.candidates, [&](const Candidate& candidate) {
      return stored::CreateCandidate(out_, text(candidate.tactic), candidate.time_us.value_or(-1),
                                     candidate.workspace, text(candidate.rejected));
    });
    return stored::CreateKernel(out_, text(kernel.region), text(kernel.tactic), kernel.tactic_flags,
                                text(kernel.code), text(kernel.precision), candidates);
  }

  Offset<stored::Value> encode(const Value& value) {
    auto shape = list(value.type.shape, [&](const Dim& dim) { return text(dim.text()); });
    return stored::CreateValue(out_, static_cast<int>(value.type.dtype), shape, value.weight,
                               value.shares);
  }

  Offset<stored::Block> encode(const Block& block) {
    auto steps = list(block.steps, [&](const Step& step) {
      return stored::CreateStep(out_, static_cast<int>(step.kind), text(step.name),
                                texts(step.nodes), out_.CreateVector(step.inputs),
                                out_.CreateVector(step.outputs), step.kernel,
                                out_.CreateVector(step.symbols), out_.CreateVector(step.blocks),
                                step.carried, text(step.zero.text()), text(step.message));
    });
    return stored::CreateBlock(out_, out_.CreateVector(block.inputs),
                               out_.CreateVector(block.outputs), steps);
  }

  Offset<stored::Plan> encode(const Plan& plan) {
    auto kernels = list(plan.kernels, [&](const Kernel& item) { return encode(item); });
    auto values = list(plan.values, [&](const Value& item) { return encode(item); });
    auto blocks = list(plan.blocks, [&](const Block& item) { return encode(item); });
    const Fingerprint& target = plan.target;
    return stored::CreatePlan(out_, text(target.device.kind), target.device.index,
                              text(target.name), text(target.architecture), text(target.libraries),
                              kernels, values, blocks, plan.weight_bytes, plan.arena_bytes,
                              text(plan.constraints), text(plan.record));
  }

  flatbuffers::FlatBufferBuilder out_;
};

void expect(bool holds, std::string_view problem) {
  if (!holds) fail(ErrorCode::invalid_engine, "it is damaged: {}", problem);
}

template <typename T>
std::vector<T> numbers(const flatbuffers::Vector<T>* items) {
  return {items->begin(), items->end()};
}

std::vector<std::string> texts(
    const flatbuffers::Vector<flatbuffers::Offset<flatbuffers::String>>* items) {
  std::vector<std::string> all;
  for (const auto* item : *items) all.push_back(item->str());
  return all;
}

DType dtype_of(int number) {
  auto dtype = dtype_from_number(number);
  expect(dtype.has_value(), "a dtype is unknown");
  return dtype.value();
}

Kernel decode(const stored::Kernel& in) {
  Kernel kernel{in.region()->str(), in.tactic()->str(), in.tactic_flags(), in.code()->str(),
                in.precision()->str()};
  for (const auto* item : *in.candidates()) {
    auto time = item->time_us() >= 0 ? std::optional(item->time_us()) : std::nullopt;
    kernel.candidates.push_back(
        {item->tactic()->str(), time, item->workspace(), item->rejected()->str()});
  }
  return kernel;
}

Plan decode(const stored::Plan& in, const ir::Symbols& symbols) {
  auto dim = [&](const flatbuffers::String* stored) {
    std::string_view text(stored->c_str(), stored->size());
    return Dim::parse(text, [&](int id) { return symbols.dim(id); });
  };
  Plan plan{{{Device::parse(in.kind()->str()).kind, in.index()},
             in.name()->str(),
             in.architecture()->str(),
             in.libraries()->str()}};
  plan.weight_bytes = in.weight_bytes();
  plan.arena_bytes = in.arena_bytes();
  plan.constraints = in.constraints()->str();
  plan.record = in.record()->str();
  for (const auto* kernel : *in.kernels()) plan.kernels.push_back(decode(*kernel));
  for (const auto* value : *in.values()) {
    ir::Type type{dtype_of(value->dtype()), {}};
    for (const auto* size : *value->shape()) type.shape.push_back(dim(size));
    plan.values.push_back({type, value->weight(), value->shares()});
  }
  for (const auto* block : *in.blocks()) {
    plan.blocks.push_back({numbers(block->inputs()), numbers(block->outputs()), {}});
    for (const auto* step : *block->steps()) {
      plan.blocks.back().steps.push_back(
          {static_cast<Step::Kind>(step->kind()), step->name()->str(), texts(step->nodes()),
           numbers(step->inputs()), numbers(step->outputs()), step->kernel(),
           numbers(step->symbols()), numbers(step->blocks()), step->carried(), dim(step->zero()),
           step->message()->str()});
    }
  }
  return plan;
}

std::shared_ptr<Model> decode_model(const stored::Index& index, std::string_view data,
                                    const std::shared_ptr<MappedFile>& file) {
  auto model = std::make_shared<Model>();
  model->file = file;
  model->region_flags = index.region_flags();
  model->origin = index.origin()->str();
  for (const auto* weight : *index.weights()) {
    uint64_t offset = weight->offset();
    expect(offset <= data.size() && offset % kAlignment == 0, "a weight is out of place");
    Tensor tensor = Tensor::view(const_cast<char*>(data.data()) + offset, dtype_of(weight->dtype()),
                                 numbers(weight->shape()), {}, file);
    expect(
        static_cast<uint64_t>(tensor.size()) <= (data.size() - offset) / dtype_size(tensor.dtype()),
        "a weight runs past its end");
    model->add_weight({tensor, texts(weight->names())});
  }
  model->graph = ir::from_binary({index.graph()->c_str(), index.graph()->size()}, [&](uint64_t i) {
    expect(i < model->weights.size(), "a weight is missing");
    return model->weights[i].tensor;
  });
  return model;
}

EngineFile decode_file(const std::shared_ptr<MappedFile>& file) {
  std::string_view bytes = file->bytes();
  if (!bytes.starts_with(kMagic)) {
    fail(ErrorCode::invalid_engine, "it is not an engine file; `tempra build` makes one");
  }
  Header header{};
  expect(bytes.size() >= sizeof header, "it is cut short");
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.version != kFormatVersion) {
    fail(ErrorCode::invalid_engine, "it has format version {}, and this release reads version {}",
         header.version, kFormatVersion);
  }
  bytes.remove_prefix(sizeof header);
  expect(header.index_size <= bytes.size() && header.data_size == bytes.size() - header.index_size,
         "it is cut short, or has been added to");
  std::string_view index = bytes.substr(0, header.index_size);
  std::string_view data = bytes.substr(header.index_size);
  expect(checksum(index) == header.index_checksum, "its index does not match its checksum");
  expect(checksum(data) == header.data_checksum, "its weights do not match their checksum");
  file->release(data);
  expect(
      padding(sizeof header + index.size()).empty() && index.size() < FLATBUFFERS_MAX_BUFFER_SIZE,
      "its index has a wrong size");
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(index.data()), index.size(), 16,
                                 static_cast<flatbuffers::uoffset_t>(index.size()));
  expect(stored::VerifyIndexBuffer(verifier), "its index is malformed");

  const stored::Index& root = *stored::GetIndex(index.data());
  EngineFile engine{decode_model(root, data, file), {}};
  for (const auto* plan : *root.plans()) {
    engine.plans.push_back(std::make_shared<Plan>(decode(*plan, *engine.model->graph.symbols)));
    validate(*engine.model, *engine.plans.back());
  }
  expect(!engine.plans.empty(), "it has no plan");
  return engine;
}

}  // namespace

void save(const EngineFile& engine, const std::filesystem::path& path) {
  // Weights that are one array under two shapes are written once.
  std::map<std::pair<const char*, size_t>, uint64_t> written;
  std::vector<std::string_view> data;
  std::vector<uint64_t> offsets;
  uint64_t size = 0;
  for (const Weight& weight : engine.model->weights) {
    std::string_view bytes = bytes_of(weight.tensor);
    auto [place, added] = written.try_emplace({bytes.data(), bytes.size()}, size);
    offsets.push_back(place->second);
    if (!added) continue;
    data.insert(data.end(), {bytes, padding(bytes.size())});
    size += bytes.size() + data.back().size();
  }

  Encoder encoder;
  std::string_view index[] = {encoder.index(engine, offsets), {}};
  index[1] = padding(sizeof(Header) + index[0].size());
  Header header{{},   kFormatVersion, index[0].size() + index[1].size(), checksum(index),
                size, checksum(data)};
  kMagic.copy(header.magic, sizeof header.magic);

  AtomicFile file(path);
  file.write({reinterpret_cast<const char*>(&header), sizeof header});
  for (std::string_view part : index) file.write(part);
  for (std::string_view part : data) file.write(part);
  file.commit();
}

EngineFile load(const std::filesystem::path& path) {
  auto file = MappedFile::open(path);
  try {
    return decode_file(file);
  } catch (const Error& error) {
    fail(ErrorCode::invalid_engine, "cannot load {}: {}", quote(path.string()), error.what());
  }
}

}  // namespace tempra::plan
