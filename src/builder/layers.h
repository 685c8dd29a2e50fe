// The layers that regions stand for, and what the constraints allow each of them.
#pragma once

#include <map>
#include <set>
#include <span>

#include "builder/constraints.h"
#include "builder/region.h"

namespace tempra::builder {

/// A layer, with one region for each way that its tensors may be laid out.
struct Layer {
  enum class Kind { plain, conversion, joined, probe };
  struct Form {
    int region = -1;
    std::vector<bool> last;  ///< Whether each input, and then the output, is channels-last.
  };

  Kind kind = Kind::plain;
  std::string name;
  std::vector<std::string> nodes;  ///< ONNX names.
  std::vector<Form> forms;
  std::vector<const Layer*> parts;  ///< Of a joined layer.
  std::vector<const Form*> part_forms;
  bool pinned = false;
};

/// Applies the policy. Layers that share a region but are allowed different tactics get a copy of
/// it each, so the rest of the builder need not know of rules.
class Layers {
 public:
  Layers(RegionTable& regions, const Tuning& tuning);

  const Constraints& constraints() const { return constraints_; }
  bool has_selector() const { return selects_; }

  /// Takes a layer whose regions come from `RegionTable::add`, and gives it with those that it is
  /// to use in their place.
  const Layer& admit(Layer layer);
  /// The same for steps that are joined as `step`, whose region is `use`.
  void admit_joined(Use& use, const plan::Step& step, std::span<const plan::Step> parts);
  /// Fails if it is the user's doing that none of the layer's regions has a tactic left.
  void refuse_if_banned(const Layer& layer) const;

  const std::deque<Layer>& all() const { return layers_; }
  /// The latest layer of this name that has the region, or nulls.
  std::pair<const Layer*, const Layer::Form*> find(const std::string& name, int region) const;
  /// The pins for this device that no layer's candidate has matched.
  std::vector<const Rule*> idle_pins() const;

 private:
  std::vector<const Rule*> rules_for(const Layer& layer) const;
  bool fits(const Rule& rule, const Layer::Form& form, const Option& option) const;
  /// Gives the form a region that has the rules' verdicts.
  void judge(const Layer& layer, Layer::Form& form, const std::vector<const Rule*>& bans,
             const std::vector<const Rule*>& pins);

  RegionTable& regions_;
  Constraints constraints_;
  std::vector<const Rule*> rules_;  // Those that hold on this device.
  bool selects_;
  std::set<const Rule*> matched_;
  std::deque<Layer> layers_;
  std::map<std::pair<std::string, int>, const Layer*> by_name_;
  std::map<std::pair<int, std::vector<std::string>>, int> copies_;
};

/// "rule 2 of the policy (its reason)"
std::string describe(const Rule& rule);

}  // namespace tempra::builder
