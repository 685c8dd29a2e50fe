// Runs one region's kernels alone, on real weights and seeded inputs.
#pragma once

#include <map>
#include <set>

#include "builder/region.h"
#include "device/timer.h"
#include "runtime/weights.h"

namespace tempra::builder {

/// The stream and the random data that all regions share.
class Bench {
 public:
  Bench(runtime::WeightStore& weights, int threads)
      : weights(weights), stream(weights.device(), threads) {}

  /// Makes the data that these regions need, at once.
  void stock(const std::vector<const Region*>& regions);
  tempra_buffer random(DType dtype, uint64_t offset) const { return pools_.at(dtype).at(offset); }
  device::Allocation allocate(uint64_t size) const;

  runtime::WeightStore& weights;
  device::Stream stream;

 private:
  std::map<DType, device::Allocation> pools_;
};

/// Whether the region can run at its typical sizes, and has work to do there.
bool can_be_timed(const Region& region);

/// A region's inputs and outputs at its typical sizes.
class Rig {
 public:
  /// A kernel ready to launch.
  class Trial {
   public:
    Trial(const Trial&) = delete;
    Trial& operator=(const Trial&) = delete;
    ~Trial() { stream_.drain(); }

    uint64_t workspace() const { return prepared_.workspace(); }
    void launch(bool follows) const;

   private:
    friend class Rig;
    Trial(Bench& bench, std::shared_ptr<const device::Kernel> kernel, const ir::Ints& symbols);

    device::Stream& stream_;
    std::shared_ptr<const device::Kernel> kernel_;
    device::Prepared prepared_;
    device::Allocation workspace_;
    std::vector<runtime::WeightStore::Resident> weights_;
    std::vector<tempra_buffer> inputs_;
    std::vector<tempra_buffer> outputs_;
  };

  /// The bench must be stocked for the region.
  Rig(Bench& bench, const Region& region);
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  std::unique_ptr<Trial> start(std::shared_ptr<const device::Kernel> kernel);
  /// The bytes of elements from all over each output of a fresh launch. Any that it leaves
  /// unwritten show.
  Tensor sample(const Trial& trial);
  /// The same elements, from a joined region's parts run one by one. They need loaded winners.
  Tensor sample_parts(RegionTable& regions);

 private:
  /// Where an input lies, unless it is a weight.
  struct Operand {
    int weight = -1;
    tempra_buffer place{};
  };

  std::unique_ptr<Trial> start(std::shared_ptr<const device::Kernel> kernel,
                               const ir::Ints& symbols, const std::vector<Operand>& operands,
                               std::vector<tempra_buffer> outputs);
  Tensor sample(const std::function<void()>& launch);

  Bench& bench_;
  const Region& region_;
  ir::Ints symbols_;
  std::vector<Operand> operands_;
  std::vector<device::Allocation> own_inputs_;
  std::set<runtime::WeightStore::Resident> shared_weights_;  // So that trials share uploads.
  std::vector<device::Allocation> outputs_;
};

/// Why two samples of the region's outputs disagree, or nothing.
std::optional<std::string> disagreement(const Region& region, bool tf32, const Tensor& found,
                                        const Tensor& expected);

}  // namespace tempra::builder
