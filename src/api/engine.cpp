#include "engine.h"

#include <deque>

#include "base/error.h"
#include "builder/constraints.h"

namespace tempra {
namespace {

std::shared_ptr<const runtime::Engine> start(const plan::EngineFile& file, device::Device& device,
                                             const LoadOptions& options, const std::string& name) {
  const plan::Plan& plan = *file.plans[0];
  if (options.memory_limit > 0 && plan.weight_bytes + plan.arena_bytes > options.memory_limit) {
    fail(ErrorCode::out_of_memory,
         "{} needs {} for its weights and {} for its arena, but its memory limit is {}", name,
         device::bytes_text(plan.weight_bytes), device::bytes_text(plan.arena_bytes),
         device::bytes_text(options.memory_limit));
  }
  auto account = std::make_shared<device::Account>(device::Account{name, options.memory_limit});
  auto store = std::make_shared<runtime::WeightStore>(file.model, device, account);
  // Its contexts hold it, so their memory is free too by the time that it ends.
  return {new runtime::Engine(file.plans[0], std::move(store), options.threads),
          [&device](const runtime::Engine* engine) {
            delete engine;
            device.allocator().trim();
          }};
}

std::shared_ptr<api::Ports> make_ports(const plan::EngineFile& file) {
  if (file.model->ports.empty()) return nullptr;
  bool repeatable = builder::Constraints::from({}, file.plans[0]->constraints).deterministic;
  return std::make_shared<api::Ports>(file.model, !repeatable);
}

TensorMap run_through(api::Ports* ports, runtime::Context& context, const TensorMap& inputs) {
  return ports == nullptr ? context.run(inputs) : ports->unpack(context.run(ports->pack(inputs)));
}

}  // namespace

struct __attribute__((visibility("hidden"))) Context::Impl {
  Impl(const Engine::Impl& engine, std::optional<void*> stream)
      : ports(engine.ports), context(engine.engine, stream) {}

  runtime::Context::Ticket enqueue(const TensorMap& inputs, const TensorMap& outputs) {
    if (!ports) return context.enqueue(inputs, outputs);
    ports->require_plain_outputs();
    constexpr size_t kMostInFlight = 32;
    if (in_flight.size() == kMostInFlight) {
      // Its errors are for its own event to report.
      const runtime::Context::Ticket& oldest = in_flight.front().first;
      oldest.job.valid() ? oldest.job.wait() : oldest.event->wait();
      in_flight.pop_front();
    }
    TensorMap packed = ports->pack(inputs);
    runtime::Context::Ticket ticket = context.enqueue(packed, outputs);
    in_flight.emplace_back(ticket, std::move(packed));
    return ticket;
  }

  std::shared_ptr<api::Ports> ports;
  /// Packed inputs, which must outlive their runs, and so the context.
  std::deque<std::pair<runtime::Context::Ticket, TensorMap>> in_flight;
  runtime::Context context;
};

struct __attribute__((visibility("hidden"))) Event::Impl {
  std::shared_ptr<Context::Impl> owner;
  runtime::Context::Ticket ticket;
};

Engine::Impl::Impl(plan::EngineFile file, device::Device& device, const LoadOptions& options,
                   const std::string& name)
    : file(std::move(file)),
      engine(start(this->file, device, options, name)),
      inputs(engine->model().inputs()),
      outputs(engine->model().outputs()),
      ports(make_ports(this->file)) {}

void Event::wait() const {
  api::guarded([&] { impl_->owner->context.wait(impl_->ticket); });
}

TensorMap Context::run(const TensorMap& inputs) {
  return api::guarded([&] { return run_through(impl_->ports.get(), impl_->context, inputs); });
}

Event Context::enqueue(const TensorMap& inputs, const TensorMap& outputs) {
  return api::guarded([&] {
    return Event(
        std::make_shared<Event::Impl>(Event::Impl{impl_, impl_->enqueue(inputs, outputs)}));
  });
}

std::vector<LayerTime> Context::profile(const TensorMap& inputs) {
  return api::guarded(
      [&] { return impl_->context.profile(impl_->ports ? impl_->ports->pack(inputs) : inputs); });
}

const Device& Engine::device() const { return impl_->engine->device().id(); }
const std::vector<TensorInfo>& Engine::inputs() const { return impl_->inputs; }
const std::vector<TensorInfo>& Engine::outputs() const { return impl_->outputs; }

TensorMap Engine::run(const TensorMap& inputs) const {
  return api::guarded([&] {
    auto give_back = [&](runtime::Context* context) {
      std::lock_guard lock(impl_->mutex);
      impl_->idle.emplace_back(context);
    };
    std::unique_ptr<runtime::Context, decltype(give_back)> context(nullptr, give_back);
    if (std::lock_guard lock(impl_->mutex); !impl_->idle.empty()) {
      context.reset(impl_->idle.back().release());
      impl_->idle.pop_back();
    }
    if (!context) context.reset(new runtime::Context(impl_->engine));
    return run_through(impl_->ports.get(), *context, inputs);
  });
}

Context Engine::context(const ContextOptions& options) const {
  return api::guarded(
      [&] { return Context(std::make_shared<Context::Impl>(*impl_, options.stream)); });
}

void Engine::save(const std::filesystem::path& path) const {
  api::guarded([&] { plan::save(impl_->file, path); });
}

std::string Engine::inspect() const {
  return plan::inspect(*impl_->file.model, impl_->file.plans, device());
}

}  // namespace tempra
