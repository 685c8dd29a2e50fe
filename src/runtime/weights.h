#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "device/stream.h"
#include "plan/plan.h"

namespace tempra::runtime {

/// Puts a model's weights on a device, each once in each form for as long as someone holds it.
/// Any thread may call it.
class WeightStore {
 public:
  using Resident = std::shared_ptr<const device::Allocation>;

  /// One way for a weight to lie on the device. Equal forms are one copy.
  struct Form {
    int weight = -1;
    uint64_t bytes = 0;
    std::string packing;                    ///< Empty if it is plain, or private to a kernel.
    std::vector<int> others;                ///< The other weights that went into it.
    const device::Kernel* owner = nullptr;  ///< Of a private packing, with its input.
    size_t input = 0;
    bool on_host = false;  ///< For a layer that runs there.

    bool is_plain() const { return packing.empty() && owner == nullptr; }
    auto operator<=>(const Form&) const = default;
  };

  WeightStore(std::shared_ptr<const plan::Model> model, device::Device& device,
              std::shared_ptr<device::Account> account);

  const plan::Model& model() const { return *model_; }
  device::Device& device() const { return stream_.device(); }
  const std::shared_ptr<device::Account>& account() const { return account_; }

  Form plain_form(int weight) const { return {weight, model_->weights[weight].tensor.byte_size()}; }
  /// The form in which `kernel` wants this input. `weights` has each input's weight, or -1.
  Form form(std::span<const int> weights, const device::Kernel& kernel, size_t input) const;

  /// Has the device make room for those of these forms that it will have to hold.
  void expect(const std::vector<Form>& forms);
  Resident plain(int weight) { return find(plain_form(weight), {}); }
  /// In its `form`. Whoever holds the result must hold the kernel too.
  Resident packed(std::span<const int> weights, const device::Kernel& kernel, size_t input);

  /// Holds on to the latest forms that kernels can share, up to this many bytes, for those that
  /// will be asked for again. They are let go as soon as a weight finds no room.
  void retain(uint64_t bytes);

 private:
  /// Writes a form's bytes to host memory. A plain form has none.
  using Pack = std::function<void(void* to)>;

  Resident find(const Form& form, const Pack& pack);
  void note_use(const Form& form, const Resident& resident);
  /// Whether the host uses the form where the model has it.
  bool is_borrowed(const Form& form, const device::Device& home) const;
  Resident place(const Form& form, const Pack& pack);

  std::shared_ptr<const plan::Model> model_;
  std::shared_ptr<device::Account> account_;
  std::mutex mutex_;
  device::Stream stream_;
  std::map<Form, std::weak_ptr<const device::Allocation>> resident_;
  uint64_t most_retained_ = 0;
  uint64_t retained_bytes_ = 0;
  std::list<Resident> retained_;  // The latest first.
};

}  // namespace tempra::runtime
