#include "builder/knowledge.h"

#include <algorithm>
#include <cstring>

#include "base/dtype.h"
#include "base/error.h"
#include "ir/binary.h"
#include "plan/checksum.h"

namespace tempra::builder {
namespace {

TimingCache::Setup setup_of(const RegionTable& regions) {
  const device::Device& device = regions.device();
  return {device.id().kind,
          device.info().name,
          regions.target().architecture,
          parse_libraries(device.info().libraries),
          (regions.flags() & TEMPRA_REGION_TF32) != 0,
          static_cast<uint64_t>(device.shares_host_memory() ? regions.threads() : 0)};
}

/// Weights of one element are part of a region, and new ones must not make it a stranger.
std::string outline_of(const Region& region) {
  ir::Graph graph = region.graph;
  for (ir::Node& node : graph.nodes) {
    if (node.op != ir::Op::constant || !is_float(node.tensor().dtype())) continue;
    Tensor blank(node.tensor().dtype(), node.tensor().shape());
    std::memset(blank.data(), 0, blank.byte_size());
    node.set("value", blank);
  }
  return plan::digest(ir::to_binary(graph));
}

/// The record that a plan with these times took, were all tactics allowed.
const Timings::Record* best_of(const Timings& timings) {
  const Timings::Record* best = nullptr;
  for (const Timings::Record& record : timings.records) {
    if (!record.result.time_us || !record.result.rejected.empty()) continue;
    if (record.result.tactic == timings.preferred) return &record;
    if (best == nullptr || record.result.time_us < best->result.time_us) best = &record;
  }
  return best;
}

std::string summary_with_sizes(const Region& region) {
  std::string text = region.summary();
  const std::vector<ir::Symbol>& table = region.graph.symbols->table;
  for (size_t i = 0; i < table.size(); ++i) {
    const ir::Symbol& symbol = table[i];
    text += fmt::format("{} s{} = {}", i == 0 ? " at" : ",", i, symbol.typical);
    if (symbol.upper < Dim::kUnbounded)
      text += fmt::format(" of {}..{}", symbol.lower, symbol.upper);
  }
  return text;
}

}  // namespace

Knowledge::Knowledge(RegionTable& regions, const Tuning& options, bool blank)
    : regions_(regions),
      options_(options),
      blank_(blank),
      cache_(blank ? std::filesystem::path() : options.timing_cache, setup_of(regions)) {
  if (blank) return;
  for (const auto& plan : options.related) learn_from(*plan);
  if (options.earlier) learn_from(*options.earlier);
}

void Knowledge::learn_from(const plan::Plan& plan) {
  const TimingCache::Setup& here = cache_.setup();
  const plan::Fingerprint& target = plan.target;
  if (target.device.kind != here.kind || target.architecture != here.architecture) return;
  Record record = Record::read(plan);
  if (!options_.keeps_choices && (target.name != here.device || record.threads != here.threads)) {
    return;
  }
  Libraries libraries = parse_libraries(target.libraries);
  std::map<std::string, bool> stale;
  auto is_stale = [&](const std::string& source) {
    auto [place, is_new] = stale.try_emplace(source);
    if (is_new) place->second = record.is_stale(source, libraries, here.libraries);
    return place->second;
  };
  std::set<std::string> affected;
  for (const Record::Choice& choice : record.choices) {
    if (is_stale(choice.source)) affected.insert(choice.region);
  }
  for (const auto& [region, entry] : record.entries) {
    // The cache comes first, so that it gives the plan that a build from the ONNX file would.
    if (!options_.refits && cache_.find(region) != nullptr) continue;
    const Timings::Record* best = best_of(entry.timings);
    Timings& timings = (inherited_[region] = entry).timings;
    std::erase_if(timings.records, [&](const Timings::Record& it) { return is_stale(it.source); });
    if (options_.keeps_choices && !affected.contains(region) &&
        (best == nullptr || !is_stale(best->source))) {
      standing_.insert(region);
    }
  }
}

const Timings* Knowledge::find(const Region& region) const {
  auto found = inherited_.find(region.digest);
  return found != inherited_.end() ? &found->second.timings : cache_.find(region.digest);
}

void Knowledge::recall(Region& region) {
  if (options_.refits && !inherited_.contains(region.digest)) {
    std::string outline = outline_of(region);
    auto alike = std::find_if(inherited_.begin(), inherited_.end(),
                              [&](const auto& entry) { return entry.second.outline == outline; });
    if (alike != inherited_.end()) {
      inherited_[region.digest] = alike->second;
      if (standing_.contains(alike->first)) standing_.insert(region.digest);
    }
  }
  const Timings* timings = find(region);
  if (timings == nullptr) return;
  region.preferred = timings->preferred;
  for (Option& option : region.options) {
    const Timings::Record* record = timings->find(option.tactic.name);
    if (record == nullptr || option.unlucky) continue;
    option.result = record->result;
    option.checked = record->checked;
  }
}

void Knowledge::keep(const Region& region) {
  if (blank_) return;
  Timings timings{region.preferred, {}};
  for (const Option& option : region.options) {
    const plan::Candidate& result = option.result;
    bool known = result.time_us || result.workspace > 0 || !result.rejected.empty();
    if (known && !option.unlucky) {
      timings.records.push_back({result, option.tactic.source, option.checked});
    }
  }
  if (auto found = inherited_.find(region.digest); found != inherited_.end()) {
    found->second.timings.merge(std::move(timings));
  } else if (!timings.records.empty()) {
    cache_.put({region.digest, region.layer, summary_with_sizes(region)}, std::move(timings));
  }
}

Record Knowledge::record() const {
  Record record{cache_.setup().threads, options_.effort};
  for (const Region& region : regions_.all()) {
    const Timings* timings = region.tuned ? find(region) : nullptr;
    if (timings != nullptr) record.entries[region.digest] = {outline_of(region), *timings};
  }
  return record;
}

}  // namespace tempra::builder
